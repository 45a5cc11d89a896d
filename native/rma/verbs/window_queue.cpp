#include "rma/verbs/window_queue.hpp"

#include <algorithm>
#include <cstring>

namespace coterie::verbs {
namespace {

using rma::QueueError, rma::Request, rma::Verb;

constexpr std::size_t kLeastRing = 256 << 10;
// A registration costs system calls, and then time for each page, whether it moves or not.
constexpr std::size_t kLeastRegistered = 256 << 10, kShareBeforeRegistering = 8;

}  // namespace

struct WindowQueue::Pin {
  std::span<std::byte> array;
  bool written;
  mutable std::size_t moved = 0;
  mutable bool tried = false;
  mutable std::unique_ptr<Region> region;
};

WindowQueue::WindowQueue(os::Poller& poller, const Fabric& fabric, std::unique_ptr<QueuePair> pair,
                         const LocalWindow& own, Target target)
    : poller_(poller),
      device_(fabric.device),
      own_(own),
      target_(target),
      ring_size_(std::max(fabric.ring, kLeastRing)),
      pair_(std::move(pair)) {}

// Any request must fit the ring, in case its array can't be registered.
WindowQueue::Limits WindowQueue::limits() const {
  const QueuePair::Limits real = pair_->limits();
  return {real.requests, real.completions, std::min(real.largest, ring_size_ / 4)};
}

bool WindowQueue::carries(Verb verb, std::size_t size) const {
  if (!Queue::carries(verb, size)) return false;
  if (!std::exchange(asked_, true)) {
    try {
      ring_.emplace(*device_, ring_size_, Access::kSink);
    } catch (const std::exception&) {
      // The channels have their buffers, or need none.
    }
  }
  return ring_.has_value();
}

std::shared_ptr<const void> WindowQueue::pin(std::span<std::byte> array, bool written) {
  return std::make_shared<Pin>(Pin{array, written});
}

// The key under which the request's local bytes are registered, if they are or now should be.
std::optional<std::uint32_t> WindowQueue::key_of(const Request& request) {
  const std::span<std::byte> window = own_.memory;
  if (own_.registered && window.data() <= request.local &&
      request.local + request.size <= window.data() + window.size()) {
    return own_.local_key;
  }
  const Pin& pin = *static_cast<const Pin*>(request.pin);
  const std::size_t enough = std::max(kLeastRegistered, pin.array.size() / kShareBeforeRegistering);
  if (!pin.tried && pin.moved + request.size >= enough && pin.array.size() >= kLeastRegistered &&
      device_->survives_fork()) {
    pin.tried = true;
    try {
      pin.region = device_->enroll(pin.array, pin.written ? Access::kSink : Access::kSource);
    } catch (const Error&) {
      // Over the limit on locked memory, or in a file that can't be pinned.
    }
  }
  return pin.region ? std::optional(pin.region->local_key) : std::nullopt;
}

// Returns false if the ring has no room yet.
bool WindowQueue::stage(const Request& request, Work& work) {
  const bool wraps = head_ % ring_size_ + request.size > ring_size_;
  const std::uint64_t start = wraps ? round_up(head_, ring_size_) : head_;
  const std::uint64_t end = start + round_up(request.size, 64);
  if (end - tail_ > ring_size_) reap();
  if (end - tail_ > ring_size_) return false;

  std::byte* const place = ring_->data() + start % ring_size_;
  const bool reads = request.verb == Verb::kRead;
  if (!reads) std::memcpy(place, request.local, request.size);
  work.local = {place, request.size};
  work.local_key = ring_->region().local_key;
  stages_.push_back({request.number, head_ = end, work.local, reads ? request.local : nullptr});
  static_cast<const Pin*>(request.pin)->moved += request.size;
  // Like the send queue, the ring is freed only by a completion.
  work.signalled |= head_ - signalled_head_ >= ring_size_ / 2;
  return true;
}

// The chain begins with the requests that were left over the last time, as `works_` does.
std::size_t WindowQueue::post(std::span<const Request> chain) {
  for (const Request& request : chain.subspan(works_.size())) {
    Work work{.kind = request.verb == Verb::kRead ? Work::Kind::kRead : Work::Kind::kWrite,
              .signalled = request.signalled,
              .id = request.number,
              .local = {request.local, request.size},
              .remote = target_.address + request.offset,
              .remote_key = target_.key};
    if (const auto key = key_of(request)) {
      work.local_key = *key;
    } else if (!stage(request, work)) {
      break;
    }
    if (work.signalled) signalled_head_ = head_;
    works_.push_back(work);
  }
  const std::size_t taken = pair_->post(works_);
  works_.erase(works_.begin(), works_.begin() + taken);
  if (taken == 0) check();
  return taken;
}

void WindowQueue::reap() {
  Completion found[32];
  while (const std::size_t count = pair_->poll(found)) done_ = found[count - 1].value;
  for (; !stages_.empty() && stages_.front().number <= done_; stages_.pop_front()) {
    const Stage& stage = stages_.front();
    if (stage.destination) std::ranges::copy(stage.bytes, stage.destination);
    tail_ = stage.end;
  }
}

// What succeeded before a fault is reported first.
std::uint64_t WindowQueue::poll() {
  const std::uint64_t before = done_;
  reap();
  if (done_ == before) check();
  return done_;
}

void WindowQueue::check() const {
  const std::optional<Fault>& fault = pair_->fault();
  if (!fault) return;
  if (fault->kind == Fault::Kind::kRefusal) {
    throw QueueError(QueueError::Kind::kRevoked, "has closed the window, or refused the range");
  }
  const bool silent = fault->kind == Fault::Kind::kSilence;
  throw QueueError(silent ? QueueError::Kind::kUnreachable : QueueError::Kind::kBroken,
                   fault->text);
}

}  // namespace coterie::verbs
