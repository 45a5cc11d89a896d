// The mutual proof, on every connection between ranks, that both ends hold the job's key.
//
//   acceptor -> dialer   a fresh challenge
//   dialer -> acceptor   who calls whom for which channel, a fresh challenge, and a tag over all
//   that acceptor -> dialer   its own tag over the same
//
// The messages have fixed sizes, and a stranger gets nothing but random bytes. The key is derived
// from the token and a number drawn for this job, so nothing can be replayed in another.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "os/net.hpp"

namespace coterie {

using Key = std::array<std::uint64_t, 2>;

// SipHash-2-4 with 128 bits of output, over whole words.
Key authenticate(const Key& key, std::span<const std::uint64_t> words);

class Handshake {
 public:
  enum class State { kPending, kProven, kFailed };
  struct Purpose {
    std::uint64_t from, to, channel;
  };

  // The channel of one who is no member and only asks the status server, with a key that is for
  // nothing else.
  static constexpr std::uint64_t kInquiry = -16;

  static Handshake as_dialer(const Key& key, Purpose purpose);
  static Handshake as_acceptor(const Key& key, int rank, const os::Fd& socket);

  void admit_inquiries(const Key& key) { inquiry_key_ = key; }

  // Reads what has arrived, never past the handshake's end, and answers it.
  State advance(const os::Fd& socket);
  // An acceptor may trust it once the state is proven.
  Purpose purpose() const { return {words_[kFrom], words_[kTo], words_[kChannel]}; }
  // The errno behind a failure, or 0.
  int error() const { return error_; }

 private:
  enum Word { kRole, kChallenge, kFrom = 3, kTo, kChannel, kCounter, kTag = 8, kWords = 10 };
  enum class Awaiting { kChallenge, kClaim, kConfirmation };

  Handshake(const Key& key, Awaiting awaiting) : key_(key), awaiting_(awaiting) {}
  std::span<std::byte> bytes(Word first, Word end);
  Key tag(Awaiting message);
  bool write(const os::Fd& socket, os::Bytes message);

  Key key_;
  std::optional<Key> inquiry_key_;
  Awaiting awaiting_;
  std::array<std::uint64_t, kWords> words_{};
  std::size_t received_ = 0;
  std::uint64_t rank_ = 0;
  int error_ = 0;
};

}  // namespace coterie
