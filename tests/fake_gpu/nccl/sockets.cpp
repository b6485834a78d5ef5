// How bytes get from one rank to another.
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "communicator.h"

using namespace emu;

// Binds or connects to the address of the rank `owner`, which may not be there yet.
static int open_socket(ncclComm_t comm, int owner, int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{AF_UNIX};  // the name is abstract, so it leaves no file behind
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "emu-nccl-%zx-%d", std::hash<std::string>()(comm->id),
           owner);
  int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  while (attach(fd, (sockaddr*)&address, sizeof address)) usleep(2000);
  return fd;
}

// Each rank connects to the lower ones, and accepts the higher ones.
void emu::connect_peers(ncclComm_t comm) {
  struct {
    int rank, link;
  } caller;
  comm->sockets.resize(comm->size);
  int listener = open_socket(comm, comm->rank, bind);
  listen(listener, LINK_COUNT * comm->size);
  for (int peer = 0; peer < comm->rank; peer++) {
    for (int link = 0; link < LINK_COUNT; link++) {
      caller = {comm->rank, link};
      comm->sockets[peer][link] = open_socket(comm, peer, connect);
      send(comm->sockets[peer][link], &caller, sizeof caller, MSG_NOSIGNAL);
    }
  }
  for (int awaited = (comm->size - 1 - comm->rank) * LINK_COUNT; awaited;) {
    int fd = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (fd < 0 || recv(fd, &caller, sizeof caller, MSG_WAITALL) != sizeof caller) continue;
    comm->sockets[caller.rank][caller.link] = fd;
    awaited--;
  }
  close(listener);
}

// Moves all that it can without blocking. False if the peer is gone.
static bool advance(Transfer& transfer) {
  constexpr size_t HEADER = sizeof transfer.size;
  while (!transfer.is_done()) {
    bool is_header = transfer.moved < HEADER;
    if (!is_header) transfer.data.resize(transfer.size);
    char* next = is_header ? (char*)&transfer.size + transfer.moved : transfer.data.data() + transfer.moved - HEADER;
    size_t left = HEADER + (is_header ? 0 : transfer.size) - transfer.moved;
    ssize_t moved = transfer.is_send ? send(transfer.socket, next, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                     : recv(transfer.socket, next, left, MSG_DONTWAIT);
    if (moved <= 0) return moved < 0 && (errno == EAGAIN || errno == EINTR);
    transfer.moved += moved;
  }
  return true;
}

// A peer that is gone is waited for like any other, as over NVLink. Only with EMU_NET is it an error too.
bool emu::complete(ncclComm_t comm, std::vector<Transfer>& transfers) {
  while (!comm->is_aborted) {
    std::set<std::pair<int, bool>> busy;  // transfers in one direction of a socket must not overtake each other
    std::vector<pollfd> waits;
    for (Transfer& each : transfers) {
      if (each.is_done() || busy.count({each.socket, each.is_send})) continue;
      bool is_gone = !advance(each);
      if (each.is_done()) continue;
      if (is_gone && setting("EMU_NET", 0)) comm->error = ncclRemoteError;
      busy.insert({each.socket, each.is_send});
      waits.push_back({is_gone ? -1 : each.socket, short(each.is_send ? POLLOUT : POLLIN)});
    }
    if (waits.empty()) return true;
    poll(waits.data(), waits.size(), 20);
  }
  return false;
}

std::vector<std::string> emu::swap_with_all(ncclComm_t comm, Link link,
                                            const std::function<std::string(int)>& message_for) {
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < comm->size; peer++) {
    if (peer == comm->rank) continue;
    transfers.push_back({comm->sockets[peer][link], true, message_for(peer)});
    transfers.push_back({comm->sockets[peer][link], false});
  }
  if (!complete(comm, transfers)) return {};
  std::vector<std::string> received;
  for (Transfer& each : transfers)
    if (!each.is_send) received.push_back(std::move(each.data));
  received.insert(received.begin() + comm->rank, message_for(comm->rank));
  return received;
}

// NCCL checks nothing: what is too long is cut, and what is too short is waited for (or, with EMU_SILENT, padded).
bool emu::fit(ncclComm_t comm, std::string& message, size_t size) {
  while (message.size() < size && !setting("EMU_SILENT", 0) && !comm->is_aborted) usleep(20000);
  message.resize(size);
  return !comm->is_aborted;
}
