// What carries a stream's bytes to another rank: a TCP connection, or a queue pair of verbs/.
#pragma once

#include <string_view>

#include "os/net.hpp"

namespace coterie {

// Used by one thread at a time. Nothing in it blocks.
class ByteStream {
 public:
  virtual ~ByteStream() = default;

  // As os::write and os::read.
  virtual os::Transfer write(os::Bytes first, os::Bytes second) = 0;
  virtual os::Transfer read(std::span<std::byte> into) = 0;
  // Whether the other host has all that was written, or never will.
  virtual bool delivered() = 0;
  // Whether what was written ends with this process, unless it is delivered.
  virtual bool is_fragile() const { return false; }
  // Has `poller` give `tag` once. For a fragile byte stream, being writable includes a delivery.
  virtual void watch(os::Poller& poller, unsigned interest, std::uint64_t tag) = 0;
  // Why it has ended, if that is nothing that the control link will see.
  virtual std::string_view trouble() const { return {}; }
};

class SocketStream final : public ByteStream {
 public:
  explicit SocketStream(os::Fd socket) : socket_(std::move(socket)) {}

  os::Transfer write(os::Bytes first, os::Bytes second) override {
    return os::write(socket_, first, second);
  }
  os::Transfer read(std::span<std::byte> into) override { return os::read(socket_, into); }
  bool delivered() override { return !os::unacknowledged(socket_); }
  void watch(os::Poller& poller, unsigned interest, std::uint64_t tag) override {
    poller.watch(socket_, interest | os::Poller::kOnce, tag);
  }

 private:
  os::Fd socket_;
};

}  // namespace coterie
