#include "transport/verbs/rdma_stream.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace coterie::verbs {
namespace {

// A long write goes in pieces, so that one is in flight while the next is copied.
constexpr std::size_t kPiece = 64 << 10;
// The writes that may be without credit.
constexpr std::size_t kWrites = 256;
// A credit is for at least a quarter of the bytes or of the writes, so few can be unread.
constexpr std::size_t kCredits = 8;
constexpr std::size_t kScratch = 4096;

// A word is a write's length, or has this bit and gives credit: writes above, bytes below.
constexpr std::uint32_t kCredit = 1u << 31;
constexpr int kByteBits = std::bit_width(RdmaStream::kMostRing);
static_assert(kWrites << kByteBits < kCredit);

constexpr Nanos kBetweenLooks = kMillisecond;
// Only a request shows that the fabric is cut, so an end that waits makes one this often.
constexpr Nanos kBetweenProbes = kSecond;

std::uint64_t number_of(const std::byte* place) { return reinterpret_cast<std::uintptr_t>(place); }

}  // namespace

RdmaStream::RdmaStream(Device& device, std::size_t ring)
    : buffer_(device, 2 * ring + kScratch, Access::kRemote),
      outbox_(buffer_.data()),
      inbox_(outbox_ + ring),
      scratch_(inbox_ + ring),
      pair_(device.make_queue_pair(kWrites + kCredits, kWrites + kCredits)),
      ring_(ring),
      slots_(pair_->limits().requests) {}

RdmaStream::End RdmaStream::end() const {
  return {pair_->address(), number_of(inbox_), number_of(scratch_), buffer_.region().remote_key,
          static_cast<std::uint32_t>(ring_)};
}

void RdmaStream::connect(const End& other, const KeepTrying& keep_trying) {
  if (other.ring < kLeastRing || !std::has_single_bit(other.ring)) {
    throw Error("the other end's buffer has a size that no rank uses");
  }
  other_ = other;
  ring_ = std::min<std::size_t>(ring_, other.ring);
  pair_->connect(other.address, keep_trying);
  pair_->expect(kWrites + kCredits);
}

// It fills a packet, which a switch with a smaller MTU than the ports' would drop.
void RdmaStream::probe() {
  post({.kind = Work::Kind::kWrite,
        .signalled = true,
        .local = {scratch_, kScratch},
        .remote = other_.scratch});
  awaited_ = posted_;
}

// An unsignalled request holds its slot until a later one is polled.
void RdmaStream::post(Work work) {
  work.id = ++posted_;
  work.local_key = buffer_.region().local_key;
  work.remote_key = other_.key;
  work.signalled |= posted_ - signalled_ >= slots_ / 2;
  if (work.signalled) signalled_ = posted_;
  if (pair_->post({&work, 1}) == 0 && !fault()) throw Error("an RDMA send queue overflowed");
}

// A credit shows that the bytes have arrived. The adapter may yet send them again, changed, if its
// acknowledgement was lost, but the other one drops what it has already had.
std::size_t RdmaStream::room() const {
  if (!has_slot() || sent_.writes - credited_.writes == kWrites) return 0;
  const std::size_t before_wrap = ring_ - (sent_.bytes & (ring_ - 1));
  return std::min({ring_ - (sent_.bytes - credited_.bytes), before_wrap, kPiece});
}

os::Transfer RdmaStream::write(os::Bytes first, os::Bytes second) {
  std::size_t written = 0;
  while (!first.empty() || !second.empty()) {
    while (room() == 0 && poll()) {
    }
    const std::size_t size = std::min(room(), first.size() + second.size());
    if (size == 0 || fault() || ended_) {
      look_around();
      return {written, ended_};
    }
    const std::size_t offset = sent_.bytes & (ring_ - 1);
    const std::size_t head = std::min(size, first.size());
    std::copy_n(second.begin(), size - head, std::copy_n(first.begin(), head, outbox_ + offset));
    first = first.subspan(head), second = second.subspan(size - head);
    post({.kind = Work::Kind::kWriteWithWord,
          .signalled = first.empty() && second.empty(),
          .local = {outbox_ + offset, size},
          .remote = other_.inbox + offset,
          .word = static_cast<std::uint32_t>(size)});
    awaited_ = posted_;
    sent_.bytes += size, ++sent_.writes, written += size;
  }
  return {written};
}

os::Transfer RdmaStream::read(std::span<std::byte> into) {
  while (arrived_.bytes - taken_ < into.size() && poll()) {
  }
  if (arrived_.bytes == taken_) look_around();
  const std::size_t size = std::min<std::size_t>(into.size(), arrived_.bytes - taken_);
  if (size == 0) return {0, ended_};
  const std::size_t offset = taken_ & (ring_ - 1);
  const std::size_t head = std::min(size, ring_ - offset);
  std::copy_n(inbox_, size - head, std::copy_n(inbox_ + offset, head, into.begin()));
  taken_ += size;
  give_credit();
  return {size};
}

bool RdmaStream::delivered() {
  while (completed_ < awaited_ && poll()) {
  }
  if (completed_ < awaited_) look_around();
  return completed_ >= awaited_ || ended_;
}

// Returns whether there was anything.
bool RdmaStream::poll() {
  Completion found[32];
  const std::size_t count = pair_->poll(found);
  if (count == 0) return false;
  std::size_t words = 0;
  for (const auto& [arrival, value] : std::span(found, count)) {
    words += arrival;
    if (!arrival) {
      completed_ = value;
    } else if (value & kCredit) {
      credited_.writes += (value - kCredit) >> kByteBits;
      credited_.bytes += value & ((1u << kByteBits) - 1);
    } else {
      arrived_.bytes += value, ++arrived_.writes;
    }
  }
  if (arrived_.bytes - repaid_.bytes > ring_ || credited_.bytes > sent_.bytes) {
    arrived_.bytes = taken_, credited_ = sent_;
    ended_ = true;  // no rank sends this
    return false;
  }
  quiet_since_ = 0;
  pair_->expect(words);
  give_credit();
  return true;
}

// With the send queue full, a completion is on its way, and its poll comes here again.
void RdmaStream::give_credit() {
  const Count owed{taken_ - repaid_.bytes, arrived_.writes - repaid_.writes};
  if ((owed.bytes < ring_ / 4 && owed.writes < kWrites / 4) || !has_slot() || ended_) return;
  post({.kind = Work::Kind::kWriteWithWord,
        .remote = other_.scratch,
        .word = static_cast<std::uint32_t>(kCredit | owed.writes << kByteBits | owed.bytes)});
  repaid_ = {taken_, arrived_.writes};
}

// For when nothing moves: finds out whether anything still can.
void RdmaStream::look_around() {
  if (ended_ || !socket_) return;
  const Nanos now = os::now();
  if (now < next_look_ && !fault()) return;
  next_look_ = now + kBetweenLooks;
  read_socket();
  if (!ended_ && fault()) {
    ended_ = true;
    trouble_ = fault()->text;
    os::write(socket_, std::as_bytes(std::span(trouble_)));  // the other end may only be waiting
  }
  if (ended_) {
    while (poll()) {  // what came just before the end
    }
  } else if (!quiet_since_) {
    quiet_since_ = now;
  } else if (now > quiet_since_ + kBetweenProbes && completed_ >= signalled_ && has_slot()) {
    probe();
  }
}

void RdmaStream::read_socket() {
  char words[256];
  const os::Transfer transfer = os::read(socket_, std::as_writable_bytes(std::span(words)));
  trouble_.assign(words, transfer.bytes);
  ended_ = transfer.ended || transfer.bytes > 0;
}

void RdmaStream::watch(os::Poller& poller, unsigned, std::uint64_t tag) {
  if (ended_) return;
  pair_->watch(poller, tag);
  poller.watch(socket_, os::Poller::kRead | os::Poller::kOnce, tag);
  next_look_ = 0;
}

}  // namespace coterie::verbs
