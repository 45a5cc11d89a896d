// TLS 1.3 from OpenSSL, with a pre-shared key and no certificate. Its handshake is how the two ends
// of every connection prove that they are of the job.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>

#include "transport/byte_stream.hpp"

struct ssl_st;

namespace coterie::tls {

using Key = std::array<unsigned char, 32>;

// One end, for one thread at a time. Nothing in it blocks.
class Session {
 public:
  enum class State {
    kPending,
    kOpen,
    kDenied,  // the other end speaks TLS, and doesn't hold this key
    kFailed,
  };
  // The key for the identity that a client claims, or null.
  using FindKey = std::function<const Key*(std::string_view identity)>;

  // A client's. `identity` says what it wants. It travels in the clear, but can't be altered.
  Session(const Key& key, std::string identity);
  // A server's.
  explicit Session(FindKey find_key);
  Session(const Session&) = delete;
  ~Session();

  // To be called when the socket is readable, or writable if it `has_unsent`. It reads nothing past
  // the handshake's end, so the socket is then fit for use without this session too.
  State shake_hands(const os::Fd& socket);
  bool has_unsent() const { return !output_.empty(); }
  // Once it is open.
  const std::string& identity() const { return identity_; }

  // As os::write, but the bytes that it has not taken must be the next to be offered.
  os::Transfer write(const os::Fd& socket, os::Bytes first, os::Bytes second = {});
  // As os::read. It gives only what has been authenticated.
  os::Transfer read(const os::Fd& socket, std::span<std::byte> into);
  // Saves system calls. But the socket no longer shows what waits, until a read has given nothing.
  void read_ahead();

  // The errno with which the socket ended, or 0.
  int error() const { return end_.error; }
  // OpenSSL's reason, if it has refused what arrived.
  const std::string& refusal() const { return refusal_; }

 private:
  struct Callbacks;

  void open_library_session();
  std::size_t receive(std::span<std::byte> into);
  bool flush(const os::Fd& socket);
  bool encrypt(os::Bytes bytes);
  void note_refusal(const os::Fd& socket);

  Key key_{};
  std::string identity_;
  const FindKey find_key_;
  ssl_st* ssl_ = nullptr;
  bool is_proven_ = false, is_denied_ = false;
  os::Transfer end_;
  std::string refusal_;

  std::string output_;    // records that the socket has not taken
  std::size_t sent_ = 0;  // of those bytes
  bool is_shut_ = false;  // it takes no more
  std::size_t owed_ = 0;  // the plain bytes in them, which count as written once all have left
  std::int64_t records_left_ = 256;  // under this key. The first are few, so that every run rekeys.

  const os::Fd* socket_ = nullptr;  // during a call
  bool reads_ahead_ = false;
  bool is_starved_ = false;  // OpenSSL can give nothing until more arrives
  bool is_dry_ = false;      // the socket has been emptied in this call
  os::Bytes peeked_;
  std::array<std::byte, 2304> peek_buffer_;
};

// A channel's connection to another host.
class Stream final : public ByteStream {
 public:
  // `link` names it, for an error.
  Stream(os::Fd socket, std::unique_ptr<Session> session, std::string link);

  os::Transfer write(os::Bytes first, os::Bytes second) override {
    return session_->write(socket_, first, second);
  }
  os::Transfer read(std::span<std::byte> into) override;
  bool delivered() override { return !os::unacknowledged(socket_); }
  void watch(os::Poller& poller, unsigned interest, std::uint64_t tag) override {
    poller.watch(socket_, interest | os::Poller::kOnce, tag);
  }
  std::string_view trouble() const override { return trouble_; }

 private:
  const os::Fd socket_;
  const std::unique_ptr<Session> session_;
  const std::string link_;
  std::string trouble_;
};

// Words for a session's refusal of what came on `link`.
std::string tampering(const std::string& link, const Session& session);

}  // namespace coterie::tls
