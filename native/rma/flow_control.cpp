#include "rma/flow_control.hpp"

namespace coterie::rma {
namespace {

// A chain is posted under the origin's lock, and for a mapped window that copies it.
constexpr std::size_t kLongestChain = 256, kLargestChain = 1 << 20;

}  // namespace

FlowControl::FlowControl(Policy& policy, const Memory& memory, std::unique_ptr<Queue> served,
                         std::unique_ptr<Queue> direct)
    : policy_(policy),
      item_(memory.item()),
      type_(memory.type()),
      served_{std::move(served)},
      direct_{std::move(direct)} {
  for (Path* path : {&served_, &direct_}) {
    if (!path->queue) continue;
    path->limits = path->queue->limits();
    path->limits.slots = std::min(path->limits.slots, policy.depth);
  }
}

void FlowControl::submit(std::shared_ptr<Transfer> transfer) {
  transfer->flow_control = this;
  transfers_.push_back(std::move(transfer));
}

bool FlowControl::apply(const Request& request) {
  Queue& queue = *(direct_.queue ? direct_ : served_).queue;
  if (!transfers_.empty() || request.size > policy_.largest || !queue.apply(request)) return false;
  ++policy_.posted, ++policy_.signalled;
  policy_.peak_outstanding = std::max<std::uint64_t>(policy_.peak_outstanding, 1);
  return true;
}

bool FlowControl::advance() {
  const std::size_t cutting = cutting_;
  bool moved = !policy_.reckless && poll();
  cut();
  const bool posted = post();
  if (!policy_.reckless || (!posted && chain_.empty())) moved |= poll();
  return moved || posted || cutting_ != cutting;
}

std::shared_ptr<Transfer> FlowControl::take_done() {
  if (cutting_ == 0 || transfers_.front()->last > served_.done + direct_.done) return nullptr;
  std::shared_ptr<Transfer> transfer = std::move(transfers_.front());
  transfers_.pop_front();
  --cutting_;
  transfer->pins.clear();
  return transfer;
}

std::deque<std::shared_ptr<Transfer>> FlowControl::shut() {
  served_.queue.reset();
  direct_.queue.reset();
  for (const auto& transfer : transfers_) transfer->pins.clear();
  cutting_ = 0;
  return std::exchange(transfers_, {});
}

FlowControl::Path& FlowControl::path_of(const Descriptor& descriptor) {
  return direct_.queue && direct_.queue->carries(descriptor.verb, item_) ? direct_ : served_;
}

// Whether the descriptor that is being cut is the last before a wait.
bool FlowControl::ends_run(const Batch& batch, const Path& path) {
  for (const Descriptor& next : std::span(batch.descriptors).subspan(descriptor_ + 1)) {
    if (!next.is_empty()) return next.is_fence || &path_of(next) != &path;
  }
  return true;
}

void FlowControl::cut() {
  if (!chain_.empty()) return;
  chain_bytes_ = 0;
  while (cutting_ < transfers_.size()) {
    Transfer& transfer = *transfers_[cutting_];
    if (descriptor_ == transfer.batch->descriptors.size()) {
      transfer.last = served_.made + direct_.made;
      ++cutting_, descriptor_ = 0;
      continue;
    }
    const Descriptor& descriptor = transfer.batch->descriptors[descriptor_];
    if (descriptor.is_fence || descriptor.is_empty()) {
      fenced_ |= descriptor.is_fence;
      ++descriptor_;
    } else if (chain_.size() == kLongestChain || chain_bytes_ >= kLargestChain ||
               !cut_piece(transfer, descriptor)) {
      return;
    }
  }
}

// Returns false if it has to wait.
bool FlowControl::cut_piece(Transfer& transfer, const Descriptor& descriptor) {
  Path& path = path_of(descriptor);
  if (fenced_ || &path != current_) {
    if (current_->done < current_->made) return false;
    current_ = &path, fenced_ = false;
  }
  std::size_t largest = std::min(path.limits.largest, policy_.largest);
  if (descriptor.verb != Verb::kWrite && descriptor.verb != Verb::kRead) {
    largest = std::max(largest - largest % item_, item_);
  }
  const std::size_t left = descriptor.length * item_ - byte_;
  const std::uint32_t size = std::min(left, largest);
  const Batch& batch = *transfer.batch;
  const bool signalled = policy_.reckless || unsignalled_ + 1 >= path.limits.slots / 2 ||
                         (size == left && ends_run(batch, path));
  const bool has_credit = path.made - path.done < path.limits.slots &&
                          (!signalled || signals_.size() < path.limits.completions);
  if (!has_credit && !policy_.reckless) return false;

  Request request{descriptor.verb, descriptor.op, signalled, type_, size};
  request.offset = descriptor.remote;
  if (descriptor.is_transfer()) {
    const Batch::Array& array = batch.arrays[descriptor.array];
    request.offset = descriptor.remote * item_ + byte_;
    request.local = &array.bytes[descriptor.local * item_ + byte_];
    if (&path == &direct_) {
      transfer.pins.resize(batch.arrays.size());
      auto& pin = transfer.pins[descriptor.array];
      if (!pin) pin = path.queue->pin(array.bytes, array.written);
      request.pin = pin.get();
    }
  }
  request.number = ++path.made;
  chain_.push_back(request);
  chain_bytes_ += size;
  unsignalled_ = signalled ? 0 : unsignalled_ + 1;
  if (signalled) signals_.push_back(request.number);
  size == left ? (++descriptor_, byte_ = 0) : byte_ += size;
  return true;
}

bool FlowControl::post() {
  if (chain_.empty()) return false;
  const std::size_t count = current_->queue->post(chain_);
  if (count == 0) return false;
  policy_.posted += count;
  policy_.signalled +=
      std::ranges::count(std::span(chain_).first(count), true, &Request::signalled);
  policy_.peak_outstanding =
      std::max(policy_.peak_outstanding, chain_[count - 1].number - current_->done);
  chain_.erase(chain_.begin(), chain_.begin() + count);
  return true;
}

bool FlowControl::poll() {
  if (current_->done == current_->made) return false;
  const std::uint64_t done = current_->queue->poll();
  while (!signals_.empty() && signals_.front() <= done) signals_.pop_front();
  return std::exchange(current_->done, done) != done;
}

}  // namespace coterie::rma
