// The messages and collectives that only move data.
#include "communicator.h"
#include "types.h"

using namespace emu;

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit({comm, stream, nullptr, peer, /*is_send=*/true, input, bytes(count, type)});
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return submit({comm, stream, nullptr, peer, /*is_send=*/false, output, bytes(count, type)});
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  if (!count) return ncclSuccess;
  Task kernel = [=, size = bytes(count, type)] {
    auto parts =
        swap_with_all(comm, COLLECTIVES, [&](int) { return read_buffer(input, comm->rank == root ? size : 0); });
    if (!parts.empty() && fit(comm, parts[root], size)) parts[root].copy(host_address(output), size);
  };
  return submit({comm, stream, kernel, root});
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  if (!count) return ncclSuccess;
  Task kernel = [=, size = bytes(count, type)] {
    auto parts = swap_with_all(comm, COLLECTIVES, [&](int) { return read_buffer(input, size); });
    for (size_t peer = 0; peer < parts.size() && fit(comm, parts[peer], size); peer++)
      parts[peer].copy(host_address(output) + peer * size, size);
  };
  return submit({comm, stream, kernel});
}

// As in NCCL, the last two are made of messages.
ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  ncclGroupStart();
  for (int peer = 0; peer < comm->size; peer++) {
    ncclSend((char*)input + bytes(count * peer, type), count, type, peer, comm, stream);
    ncclRecv((char*)output + bytes(count * peer, type), count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
  ncclGroupStart();
  ncclSend(input, count, type, root, comm, stream);
  for (int peer = 0; comm->rank == root && peer < comm->size; peer++)
    ncclRecv((char*)output + bytes(count * peer, type), count, type, peer, comm, stream);
  return ncclGroupEnd();
}
