// Devices, their properties and their contexts.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "state.h"

using namespace emu;

int emu::installed_devices() { return setting("EMU_DEVICES", 4); }

cudaStream_t emu::open_context() {
  auto lock = lock_state();
  cudaStream_t& stream = state().default_streams[current_device];
  if (!stream) {
    stream = new CUstream_st{current_device};
    state().streams.push_back(stream);
  }
  return stream;
}

static int visible_devices() {
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return installed_devices();
  int found = *list && *list != '-';
  for (; *list; list++) found += *list == ',';
  return found;
}

static int attribute(cudaDeviceAttr which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor:
    case cudaDevAttrMultiProcessorCount:
      return 8;
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrMaxThreadsPerBlock:
      return 1024;
    case cudaDevAttrMaxGridDimX:
      return INT32_MAX;
    case cudaDevAttrMaxSharedMemoryPerBlock:
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return 48 << 10;
    default:
      return 0;
  }
}

extern "C" {
cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_devices();
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= visible_devices()) return cudaErrorInvalidDevice;
  current_device = device;
  open_context();  // as it does since CUDA 12
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return sync_device("sync.device"); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  open_context();
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  snprintf(text, size, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}

// A small sm80.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int device) {
  *gpu = {};
  strcpy(gpu->name, "Emulated GPU");
  gpu->major = 8;
  gpu->totalGlobalMem = DEVICE_MEMORY;
  gpu->multiProcessorCount = 8;
  gpu->warpSize = 32;
  gpu->maxThreadsPerBlock = gpu->maxThreadsDim[0] = gpu->maxThreadsDim[1] = 1024;
  gpu->maxThreadsDim[2] = 64;
  gpu->maxGridSize[0] = INT32_MAX;
  gpu->maxGridSize[1] = gpu->maxGridSize[2] = 65535;
  gpu->maxThreadsPerMultiProcessor = 2048;
  gpu->maxBlocksPerMultiProcessor = 32;
  gpu->regsPerBlock = gpu->regsPerMultiprocessor = 65536;
  gpu->l2CacheSize = 1 << 22;
  gpu->sharedMemPerBlock = gpu->sharedMemPerBlockOptin = gpu->sharedMemPerMultiprocessor = 48 << 10;
  gpu->pciBusID = gpu->uuid.bytes[0] = device;
  gpu->unifiedAddressing = 1;
  return cudaSuccess;
}
}
