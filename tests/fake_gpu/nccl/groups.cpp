// How calls become kernels: one for each communicator, at the end of a group of calls or at once outside of one.
#include <map>

#include "communicator.h"

using namespace emu;

static thread_local std::vector<Operation> open_group;
static thread_local int group_depth;

// The kernel. Its messages move side by side, so their order within a group can't deadlock.
static void run_operations(ncclComm_t comm, const std::vector<Operation>& operations) {
  std::vector<Transfer> transfers;
  std::vector<std::string> to_self;  // the oldest is last
  for (auto& each : operations) {
    if (each.collective) {
      each.collective();
    } else if (each.peer != comm->rank) {
      transfers.push_back({each.socket(), each.is_send, read_buffer(each.buffer, each.is_send ? each.size : 0)});
    } else if (each.is_send) {
      to_self.insert(to_self.begin(), read_buffer(each.buffer, each.size));
    }
  }
  if (!complete(comm, transfers)) return;
  auto transfer = transfers.begin();
  for (auto& each : operations) {
    if (each.collective) continue;
    std::string message;
    if (each.peer != comm->rank) {
      message = std::move(transfer++->data);
    } else if (!each.is_send && !to_self.empty()) {
      message = to_self.back();
      to_self.pop_back();
    }
    if (!each.is_send && fit(comm, message, each.size)) message.copy(host_address(each.buffer), each.size);
  }
}

// NCCL connects a link at its first use, for which the host waits until the peer makes its own.
static bool greet_on_new_links(ncclComm_t comm, const std::vector<Operation>& operations) {
  std::vector<Transfer> greetings;
  for (auto& each : operations) {
    for (int peer = 0; peer < comm->size; peer++) {
      if (peer == comm->rank || !(each.collective || peer == each.peer)) continue;
      int socket = each.collective ? comm->sockets[peer][COLLECTIVES] : each.socket();
      if (!comm->used_sockets.insert(socket).second) continue;
      greetings.push_back({socket, true});
      greetings.push_back({socket, false});
    }
  }
  return complete(comm, greetings);
}

static ncclResult_t launch_group() {
  std::map<ncclComm_t, std::vector<Operation>> by_comm;
  for (auto& each : open_group) by_comm[each.comm].push_back(std::move(each));
  open_group.clear();
  for (auto& [comm, operations] : by_comm) {
    if (!greet_on_new_links(comm, operations)) return fail(ncclInternalError, "the communicator was aborted");
    cudaStream_t stream = operations[0].stream;
    cudaStreamCaptureStatus is_capturing;
    cudaStreamIsCapturing(stream, &is_capturing);
    count("nccl.launches");
    if (!is_capturing) cudaStreamWaitEvent(stream, comm->last_kernel);
    launch(stream, [comm = comm, operations = std::move(operations)] { run_operations(comm, operations); });
    if (!is_capturing) cudaEventRecord(comm->last_kernel, stream);
  }
  return ncclSuccess;
}

ncclResult_t emu::submit(Operation operation) {
  if (operation.peer < 0 || operation.peer >= operation.comm->size)
    return fail(ncclInvalidArgument, "invalid root or peer");
  int callers_device;
  cudaGetDevice(&callers_device);
  cudaSetDevice(operation.comm->device);
  operation.stream = resolve(operation.stream);
  cudaSetDevice(callers_device);  // NCCL does the same, so a thread on another device gets a context there
  open_group.push_back(std::move(operation));
  return group_depth ? ncclSuccess : launch_group();
}

ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (!group_depth) return fail(ncclInvalidUsage, "not in a group call");
  return --group_depth ? ncclSuccess : launch_group();
}

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* info) {
  group_depth--;
  open_group.clear();
  info->estimatedTime = 1;
  return ncclSuccess;
}
