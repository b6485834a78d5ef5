// Making, asking and ending communicators.
#include <net/if.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <random>

#include "communicator.h"

using namespace emu;

static thread_local std::string last_error;

ncclResult_t emu::fail(ncclResult_t result, const std::string& reason) {
  last_error = reason;
  return result;
}

static std::string variable(const char* name) { return getenv(name) ? getenv(name) : ""; }

// Blocks until every rank has come.
static ncclResult_t join(ncclComm_t* result, const std::string& id, int size, int rank) {
  ncclComm_t comm = *result = new ncclComm{id, rank, size};
  cudaGetDevice(&comm->device);
  cudaEventCreateWithFlags(&comm->last_kernel, cudaEventDisableTiming);
  count("nccl.inits");
  connect_peers(comm);
  std::string gpu =
      variable("NCCL_HOSTID") + "/" + variable("CUDA_VISIBLE_DEVICES") + "/" + std::to_string(comm->device);
  std::vector<std::string> gpus = swap_with_all(comm, SETUP, [&](int) { return gpu; });
  bool is_shared = std::set(gpus.begin(), gpus.end()).size() < gpus.size();
  return is_shared ? fail(ncclInvalidUsage, "Multiple Ranks are using the same GPU/Partition.") : ncclSuccess;
}

static std::string next_child_id(ncclComm_t comm) { return comm->id + "/" + std::to_string(comm->children++); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::string interface = variable("NCCL_SOCKET_IFNAME");  // only a whole name is understood
  if (!interface.empty() && !if_nametoindex(interface.c_str()))
    return fail(ncclInvalidUsage, "Bootstrap : no socket interface found");
  std::random_device random;
  *id = {};
  sprintf(id->internal, "%x-%x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return join(comm, id.internal, size, rank);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return join(comm, id.internal, size, rank);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int, ncclUniqueId* ids, ncclConfig_t*) {
  return join(comm, ids->internal, size, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* result, ncclConfig_t*) {
  std::array<int, 3> mine{color, key, comm->rank}, theirs;  // ranks of one color are ordered by key, then by old rank
  std::string id = next_child_id(comm) + "/" + std::to_string(color);
  int size = 0, rank = 0;
  for (std::string& message : swap_with_all(comm, SETUP, [&](int) { return std::string((char*)&mine, sizeof mine); })) {
    message.copy((char*)&theirs, sizeof theirs);
    if (theirs[0] != color) continue;
    size++;
    rank += theirs < mine;
  }
  if (!size) return fail(ncclInternalError, "the communicator was aborted");
  if (color != NCCL_SPLIT_NOCOLOR) return join(result, id, size, rank);
  *result = nullptr;
  return ncclSuccess;
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int count, ncclComm_t* result, ncclConfig_t*, int) {
  int below = std::count_if(excluded, excluded + count, [&](int rank) { return rank < comm->rank; });
  return join(result, next_child_id(comm), comm->size - count, comm->rank - below);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  while (cudaEventQuery(comm->last_kernel) == cudaErrorNotReady && !comm->is_aborted) usleep(500);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm || comm->is_aborted.exchange(true)) return ncclSuccess;
  for (int peer = 0; peer < comm->size; peer++) {
    if (peer == comm->rank) continue;
    for (int socket : comm->sockets[peer]) shutdown(socket, SHUT_RDWR);
  }
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm) ncclCommFinalize(comm);
  return ncclCommAbort(comm);
}

const char* ncclGetLastError(ncclComm_t) { return last_error.c_str(); }

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int* device) {
  *device = comm->device;
  return ncclSuccess;
}

ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }
