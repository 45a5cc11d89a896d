#include "control/handshake.hpp"

#include <bit>

namespace coterie {

Key authenticate(const Key& key, std::span<const std::uint64_t> words) {
  std::uint64_t v[] = {key[0] ^ 0x736f6d6570736575, key[1] ^ 0x646f72616e646f6d ^ 0xee,
                       key[0] ^ 0x6c7967656e657261, key[1] ^ 0x7465646279746573};
  const auto mix = [&v](int into, int from, int turn) {
    v[into] += v[from];
    v[from] = std::rotl(v[from], turn) ^ v[into];
  };
  const auto rounds = [&](int count) {
    while (count--) {
      mix(0, 1, 13), mix(2, 3, 16);
      v[0] = std::rotl(v[0], 32);
      mix(2, 1, 17), mix(0, 3, 21);
      v[2] = std::rotl(v[2], 32);
    }
    return v[0] ^ v[1] ^ v[2] ^ v[3];
  };
  const auto absorb = [&](std::uint64_t word) {
    v[3] ^= word;
    rounds(2);
    v[0] ^= word;
  };
  for (const std::uint64_t word : words) absorb(word);
  absorb(std::uint64_t{words.size_bytes()} << 56);
  v[2] ^= 0xee;
  const std::uint64_t low = rounds(4);
  v[1] ^= 0xdd;
  return {low, rounds(4)};
}

Handshake Handshake::as_dialer(const Key& key, Purpose purpose) {
  Handshake handshake(key, Awaiting::kChallenge);
  handshake.words_[kFrom] = purpose.from;
  handshake.words_[kTo] = purpose.to;
  handshake.words_[kChannel] = purpose.channel;
  os::random_bytes(handshake.bytes(kCounter, kTag));
  return handshake;
}

Handshake Handshake::as_acceptor(const Key& key, int rank, const os::Fd& socket) {
  Handshake handshake(key, Awaiting::kClaim);
  handshake.rank_ = rank;
  os::random_bytes(handshake.bytes(kChallenge, kFrom));
  handshake.write(socket, handshake.bytes(kChallenge, kFrom));  // a failure shows at the next read
  return handshake;
}

Handshake::State Handshake::advance(const os::Fd& socket) {
  const std::span<std::byte> message = awaiting_ == Awaiting::kChallenge ? bytes(kChallenge, kFrom)
                                       : awaiting_ == Awaiting::kClaim   ? bytes(kFrom, kWords)
                                                                         : bytes(kTag, kWords);
  const os::Transfer transfer = os::read(socket, message.subspan(received_));
  error_ = transfer.error;
  if (transfer.ended) return State::kFailed;
  if ((received_ += transfer.bytes) < message.size()) return State::kPending;
  received_ = 0;

  if (awaiting_ == Awaiting::kChallenge) {
    const Key claim = tag(Awaiting::kClaim);
    words_[kTag] = claim[0], words_[kTag + 1] = claim[1];
    awaiting_ = Awaiting::kConfirmation;
    return write(socket, bytes(kFrom, kWords)) ? State::kPending : State::kFailed;
  }
  if (awaiting_ == Awaiting::kClaim && words_[kChannel] == kInquiry) {
    if (!inquiry_key_) return State::kFailed;
    key_ = *inquiry_key_, rank_ = words_[kTo];
  }
  const Key expected = tag(awaiting_);
  if ((words_[kTag] ^ expected[0]) | (words_[kTag + 1] ^ expected[1])) return State::kFailed;
  if (awaiting_ == Awaiting::kConfirmation) return State::kProven;
  const Key confirmation = tag(Awaiting::kConfirmation);
  const bool proven = words_[kTo] == rank_ && write(socket, std::as_bytes(std::span(confirmation)));
  return proven ? State::kProven : State::kFailed;
}

std::span<std::byte> Handshake::bytes(Word first, Word end) {
  return std::as_writable_bytes(std::span(words_).subspan(first, end - first));
}

// The role is part of the tag, so that one end's can't be reflected as the other's.
Key Handshake::tag(Awaiting message) {
  words_[kRole] = static_cast<std::uint64_t>(message);
  return authenticate(key_, std::span(words_).first(kTag));
}

// A new connection's buffer always has room for these few bytes.
bool Handshake::write(const os::Fd& socket, os::Bytes message) {
  return os::write(socket, message).bytes == message.size();
}

}  // namespace coterie
