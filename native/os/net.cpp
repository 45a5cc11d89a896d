#include "os/net.hpp"

#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <vector>

namespace coterie::os {
namespace {

constexpr std::size_t kMostPassed = 8;

struct alignas(cmsghdr) Ancillary {
  char bytes[CMSG_SPACE(kMostPassed * sizeof(int))] = {};
};

// TCP options fail harmlessly on a Unix socket.
void set(const Fd& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

int get(const Fd& socket, int option) {
  int value = 0;
  socklen_t length = sizeof value;
  getsockopt(socket.get(), SOL_SOCKET, option, &value, &length);
  return value;
}

int type_of(SocketKind kind) {
  return kind == SocketKind::kStream   ? SOCK_STREAM
         : kind == SocketKind::kPacket ? SOCK_SEQPACKET
                                       : SOCK_DGRAM;
}

Fd open_socket(int family, SocketKind kind) {
  return Fd::open([&] { return socket(family, type_of(kind) | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

struct AbstractName {
  explicit AbstractName(const std::string& name)
      : length(offsetof(sockaddr_un, sun_path) + 1 +
               name.copy(address.sun_path + 1, sizeof address.sun_path - 1)) {}
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX};
  const socklen_t length;
};

Fd connect_to(const sockaddr* address, socklen_t length, SocketKind kind) {
  Fd fd = open_socket(address->sa_family, kind);
  if (!fd) return fd;
  set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  if (connect(fd.get(), address, length) == 0 || errno == EINPROGRESS) return fd;
  const int error = errno;
  fd = Fd();
  errno = error;
  return fd;
}

Transfer outcome(ssize_t result) {
  if (result >= 0) return {.bytes = static_cast<std::size_t>(result)};
  // ETOOMANYREFS: too many of this user's descriptors are in flight, until receivers catch up.
  if (errno == EAGAIN || errno == EINTR || errno == ETOOMANYREFS) return {};
  return {.ended = true, .error = errno};
}

}  // namespace

Fd take_socket(std::vector<Fd>& sockets, SocketKind kind) {
  const auto found =
      std::ranges::find(sockets, type_of(kind), [](const Fd& each) { return get(each, SO_TYPE); });
  if (found == sockets.end()) return {};
  Fd socket = std::move(*found);
  sockets.erase(found);
  return socket;
}

Fd dial(const Address& address, SocketKind kind) {
  if (address.is_unix()) {
    const AbstractName name(address.host);
    return connect_to(name.get(), name.length, kind);
  }
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found)) {
    errno = EADDRNOTAVAIL;
    return {};
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  return connect_to(found->ai_addr, found->ai_addrlen, kind);
}

Fd accept(const Fd& listener) {
  Fd fd = Fd::open(
      [&] { return accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  if (fd) set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  return fd;
}

void refuse_more(const Fd& socket) { shutdown(socket.get(), SHUT_RD); }

Fd datagram_socket() { return open_socket(AF_UNIX, SocketKind::kDatagram); }

// A full queue at the other end will do. But what stopped processes have not read also counts
// against the sending socket, so long before that is full a new one sends instead.
void wake(const Fd& from, const std::string& name) {
  constexpr std::size_t kMostUnread = 64 << 10;
  const Fd fresh = unacknowledged(from) > kMostUnread ? datagram_socket() : Fd();
  const AbstractName to(name);
  sendto((fresh ? fresh : from).get(), "", 0, MSG_DONTWAIT | MSG_NOSIGNAL, to.get(), to.length);
}

void clear_wakes(const Fd& socket) {
  mmsghdr discarded[16] = {};
  recvmmsg(socket.get(), discarded, std::size(discarded), MSG_DONTWAIT, nullptr);
}

bool is_bound(const Fd& probe, const std::string& name) {
  const AbstractName to(name);
  return connect(probe.get(), to.get(), to.length) == 0 || errno != ECONNREFUSED;
}

bool is_unix(const Fd& socket) { return get(socket, SO_DOMAIN) == AF_UNIX; }

bool may_be_same_user(const Fd& socket) {
  if (!is_unix(socket)) return true;
  ucred peer;
  socklen_t length = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

int process_of(const Fd& socket) {
  ucred peer;
  socklen_t length = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 ? peer.pid : 0;
}

void keep_watch(const Fd& socket) {
  set(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set(socket, IPPROTO_TCP, TCP_KEEPIDLE, 2);
  set(socket, IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, 10'000);
}

std::size_t unacknowledged(const Fd& socket) {
  int bytes = 0;
  return ioctl(socket.get(), SIOCOUTQ, &bytes) == 0 ? bytes : 0;
}

Transfer write(const Fd& socket, Bytes first, Bytes second, std::span<const SharedFd> passed) {
  constexpr int kFlags = MSG_NOSIGNAL | MSG_DONTWAIT;
  if (second.empty() && passed.empty()) {
    return outcome(send(socket.get(), first.data(), first.size(), kFlags));
  }
  iovec parts[] = {{const_cast<std::byte*>(first.data()), first.size()},
                   {const_cast<std::byte*>(second.data()), second.size()}};
  msghdr message{.msg_iov = parts, .msg_iovlen = 2};
  Ancillary ancillary;
  if (const std::size_t count = std::min(passed.size(), kMostPassed)) {
    message.msg_control = ancillary.bytes;
    message.msg_controllen = CMSG_SPACE(count * sizeof(int));
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(count * sizeof(int));
    for (std::size_t i = 0; i < count; ++i) {
      const int fd = passed[i]->get();
      std::memcpy(CMSG_DATA(rights) + i * sizeof fd, &fd, sizeof fd);
    }
  }
  return outcome(sendmsg(socket.get(), &message, kFlags));
}

Transfer read(const Fd& socket, std::span<std::byte> into) {
  const ssize_t result = recv(socket.get(), into.data(), into.size(), MSG_DONTWAIT);
  return result == 0 ? Transfer{.ended = true} : outcome(result);
}

// A plain read would discard the descriptors that don't fit. A peek gets copies of them.
Transfer read(const Fd& socket, std::span<std::byte> into, std::deque<Fd>& passed) {
  iovec part{into.data(), into.size()};
  Ancillary ancillary;
  msghdr message{.msg_iov = &part,
                 .msg_iovlen = 1,
                 .msg_control = ancillary.bytes,
                 .msg_controllen = sizeof ancillary.bytes};
  const ssize_t result =
      recvmsg(socket.get(), &message, MSG_PEEK | MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (result <= 0) return result == 0 ? Transfer{.ended = true} : outcome(result);
  std::vector<Fd> arrived;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message);
  if (rights && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS) {
    for (std::size_t i = 0; i < (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int); ++i) {
      int fd;
      std::memcpy(&fd, CMSG_DATA(rights) + i * sizeof fd, sizeof fd);
      arrived.push_back(Fd::adopt(fd));
    }
  }
  if (message.msg_flags & MSG_CTRUNC) {
    if (arrived.size() == kMostPassed) return {.ended = true, .error = EMSGSIZE};
    errno = EMFILE;
    fail("receiving shared memory");
  }
  const Transfer transfer = read(socket, into.first(result));
  if (transfer.bytes) std::ranges::move(arrived, std::back_inserter(passed));
  return transfer;
}

}  // namespace coterie::os
