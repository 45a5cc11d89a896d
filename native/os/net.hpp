// Sockets, none of which ever blocks.
#pragma once

#include <cerrno>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "os/os.hpp"

namespace coterie::os {

// A numeric IP address and a port, or with port 0 the name of an abstract Unix socket.
struct Address {
  std::string host;
  int port = 0;
  bool is_trusted = false;  // data may travel there in the clear
  int node = -1;            // the NUMA node of a local rank, if that is known and not this one's
  bool is_unix() const { return port == 0; }
};

// Whether an errno says that this process, or the whole system, has no descriptor left.
inline bool is_shortage(int error) { return error == EMFILE || error == ENFILE; }

// The last two are for Unix sockets. A packet socket has connections, and keeps writes apart.
enum class SocketKind { kStream, kPacket, kDatagram };
// Takes the first of that kind out of `sockets`. The result is empty if there is none.
Fd take_socket(std::vector<Fd>& sockets, SocketKind kind);

// Starts to connect. The result is empty, with errno set, if that has failed already.
Fd dial(const Address& address, SocketKind kind = SocketKind::kStream);
// The next waiting connection. The result is empty, with errno set, if there is none.
Fd accept(const Fd& listener);

// What the other end of a Unix socket has written can still be read, and its next write fails.
void refuse_more(const Fd& socket);

// An unbound Unix socket. The result is empty, with errno set, if there is no descriptor.
Fd datagram_socket();
// Makes the datagram socket of that abstract name readable, if there is one.
void wake(const Fd& from, const std::string& name);
void clear_wakes(const Fd& socket);
// Whether there is one, which doesn't notice. `probe` must have no other use.
bool is_bound(const Fd& probe, const std::string& name);

bool is_unix(const Fd& socket);
// False for a Unix socket whose other end belongs to another user.
bool may_be_same_user(const Fd& socket);
// The process at the other end of a Unix socket, as this one numbers it. 0 if it can't see that
// one.
int process_of(const Fd& socket);
// Has the kernel probe an idle TCP connection, and end it once the other host has been silent for
// ten seconds. The other kernel answers, so a busy or stopped process is not taken for dead.
void keep_watch(const Fd& socket);
// Bytes written to a TCP socket that the other host has not acknowledged.
std::size_t unacknowledged(const Fd& socket);

// How a read or write went: `bytes` moved, which is 0 if it would have blocked, or else `ended`,
// with the errno or 0 for an orderly hang-up.
struct Transfer {
  std::size_t bytes = 0;
  bool ended = false;
  int error = 0;
};

using Bytes = std::span<const std::byte>;
Transfer write(const Fd& socket, Bytes first, Bytes second = {},
               std::span<const SharedFd> passed = {});
Transfer read(const Fd& socket, std::span<std::byte> into);
// Descriptors that came with the bytes are appended to `passed`. If the process has no room for
// them, this throws std::system_error and leaves them and the bytes to be read later.
Transfer read(const Fd& socket, std::span<std::byte> into, std::deque<Fd>& passed);

}  // namespace coterie::os
