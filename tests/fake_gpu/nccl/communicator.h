// NCCL between local processes, over Unix sockets. In a collective each rank sends each other one a message.
#pragma once
#include <nccl.h>

#include <array>
#include <atomic>
#include <set>
#include <string>
#include <vector>

#include "../emulator.h"

namespace emu {
// Two ranks have a socket for each of these, so that one kind of traffic never meets another.
enum Link { SETUP, COLLECTIVES, TO_HIGHER_RANK, TO_LOWER_RANK, LINK_COUNT };
}  // namespace emu

// Never freed, since a stream may still hold a kernel of it.
struct ncclComm {
  std::string id;
  int rank, size, device = 0, children = 0;
  std::vector<std::array<int, emu::LINK_COUNT>> sockets;  // by peer
  std::set<int> used_sockets;
  std::vector<const char*> premul_factors;
  cudaEvent_t last_kernel;  // a communicator's kernels run in order, whatever their streams
  std::atomic<bool> is_aborted = false;
  std::atomic<ncclResult_t> error = ncclSuccess;
};

namespace emu {
// One message on its way through a socket: its size, then its data.
struct Transfer {
  int socket;
  bool is_send;
  std::string data;
  uint64_t size = data.size(), moved = 0;
  bool is_done() const { return moved == sizeof size + size; }
};

// One call of the user: a collective, or else a send or a receive.
struct Operation {
  ncclComm_t comm;
  cudaStream_t stream;
  Task collective;
  int peer = 0;  // or the root
  bool is_send = false;
  const void* buffer = nullptr;
  size_t size = 0;
  int socket() const { return comm->sockets[peer][is_send == (peer > comm->rank) ? TO_HIGHER_RANK : TO_LOWER_RANK]; }
};

inline std::string read_buffer(const void* buffer, size_t size) {
  return size ? std::string(host_address(buffer), size) : std::string();
}

// sockets.cpp
void connect_peers(ncclComm_t comm);
// False if the communicator is aborted first.
bool complete(ncclComm_t comm, std::vector<Transfer>& transfers);
// What each rank has for this one. Empty after an abort.
std::vector<std::string> swap_with_all(ncclComm_t comm, Link link, const std::function<std::string(int)>& message_for);
// Gives a received message the size that this rank expects. False if the communicator is aborted first.
bool fit(ncclComm_t comm, std::string& message, size_t size);

// communicators.cpp
ncclResult_t fail(ncclResult_t result, const std::string& reason);

// groups.cpp
ncclResult_t submit(Operation operation);
}  // namespace emu
