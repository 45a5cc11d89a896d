#include "transport/shm.hpp"

#include <new>

namespace coterie::shm {
namespace {

constexpr std::size_t kRingAlignment = 4096;

std::size_t ring_offset(std::size_t readers, std::size_t depth) {
  return round_up(sizeof(Preamble) + readers * (sizeof(Receipt) + depth * sizeof(Slot)),
                  kRingAlignment);
}

}  // namespace

Layout::Layout(std::byte* segment)
    : preamble(reinterpret_cast<Preamble*>(segment)),
      receipts(reinterpret_cast<Receipt*>(preamble + 1)),
      slots(reinterpret_cast<Slot*>(receipts + preamble->readers)),
      ring(segment + ring_offset(preamble->readers, preamble->depth)) {}

std::size_t Layout::size(std::size_t readers, std::size_t depth, std::size_t ring_bytes) {
  return ring_offset(readers, depth) + ring_bytes;
}

Inbox::Inbox(std::byte* segment, std::size_t reader) {
  const Layout layout(segment);
  preamble_ = layout.preamble;
  slots_ = layout.slots + reader * preamble_->depth;
  ring_ = layout.ring;
  receipt_ = layout.receipts + reader;
  mask_ = preamble_->depth - 1;
}

Outbox::Outbox(std::size_t readers, std::size_t depth, std::size_t ring_bytes, bool reserved)
    : descriptor_(os::make_segment(Layout::size(readers, depth, ring_bytes), reserved)),
      mapping_(*descriptor_),
      depth_(depth),
      ring_bytes_(ring_bytes),
      queues_(readers),
      holds_(readers * depth) {
  if (reserved) mapping_.populate();
  new (segment()) Preamble{readers, depth, ring_bytes};
  layout_ = Layout(segment());
  for (std::size_t i = 0; i < readers; ++i) layout_.receipts[i].released = kFirstCount;
  for (std::size_t i = 0; i < readers * depth; ++i) layout_.slots[i].header.stamp = kFirstCount;
}

std::byte* Outbox::reserve(std::size_t size) {
  std::size_t offset = head_ & (ring_bytes_ - 1);
  start_ = head_;
  if (offset + size > ring_bytes_) {  // a payload is never split by the end of the ring
    start_ += ring_bytes_ - offset;
    offset = 0;
  }
  if (start_ + size - tail_ > ring_bytes_) {
    tail_ = head_;
    for (std::size_t reader = 0; reader < queues_.size(); ++reader) {
      const Queue& queue = queues_[reader];
      if (queue.released == queue.posted || all_released(reader)) continue;
      const std::uint64_t held = holds_[reader * depth_ + (queue.released & (depth_ - 1))];
      if (held < tail_) tail_ = held, slowest_ = reader;
    }
    if (start_ + size - tail_ > ring_bytes_) return nullptr;
  }
  return layout_.ring + offset;
}

}  // namespace coterie::shm
