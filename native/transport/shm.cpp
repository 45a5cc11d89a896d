#include "transport/shm.hpp"

#include <new>

namespace coterie::shm {
namespace {

constexpr std::size_t kRingAlignment = 4096;

// Large arrays begin near the start of a page, and copies are slow between places that lie close
// together within their pages.
constexpr std::size_t kPairBufferSkew = kRingAlignment / 2;

// With several readers, each one's slots have pages of their own, which can lie on its node.
std::size_t slots_offset(const Dimensions& of) {
  return round_up(sizeof(Preamble) + of.readers * sizeof(Receipt),
                  of.readers > 1 ? kRingAlignment : kApart);
}

std::size_t ring_offset(const Dimensions& of) {
  return round_up(slots_offset(of) + of.readers * of.depth * sizeof(Slot), kRingAlignment);
}

std::size_t pair_buffers_offset(const Dimensions& of, std::size_t reader) {
  const std::size_t skew = of.pair_buffer_bytes ? kPairBufferSkew : 0;
  return ring_offset(of) + of.ring_bytes + skew +
         reader * PairBuffers::kEach * of.pair_buffer_bytes;
}

}  // namespace

Layout::Layout(std::byte* segment)
    : preamble(reinterpret_cast<Preamble*>(segment)),
      receipts(reinterpret_cast<Receipt*>(preamble + 1)),
      slots(reinterpret_cast<Slot*>(segment + slots_offset(*preamble))),
      ring(segment + ring_offset(*preamble)) {}

std::size_t Layout::size(const Dimensions& dimensions) {
  return pair_buffers_offset(dimensions, dimensions.readers);
}

std::byte* Layout::pair_buffers(std::size_t reader) const {
  return reinterpret_cast<std::byte*>(preamble) + pair_buffers_offset(*preamble, reader);
}

Inbox::Inbox(std::byte* segment, std::size_t reader) {
  const Layout layout(segment);
  preamble_ = layout.preamble;
  slots_ = layout.slots + reader * preamble_->depth;
  ring_ = layout.ring;
  pair_buffers_ = layout.pair_buffers(reader);
  receipt_ = layout.receipts + reader;
  mask_ = preamble_->depth - 1;
}

Outbox::Outbox(const Dimensions& dimensions, bool reserved, std::span<const int> nodes)
    : descriptor_(os::make_segment(Layout::size(dimensions), false)),
      mapping_(*descriptor_),
      depth_(dimensions.depth),
      ring_bytes_(dimensions.ring_bytes),
      queues_(dimensions.readers),
      holds_(queues_.size() * depth_) {
  // A ring for several readers stays here: plans send nearly all of it to ranks on this node.
  const std::size_t size = Layout::size(dimensions), each = depth_ * sizeof(Slot);
  for (std::size_t reader = 0; reader < nodes.size(); ++reader) {
    if (nodes[reader] < 0) continue;
    nodes.size() == 1
        ? mapping_.prefer_node(nodes[reader], 0, size)
        : mapping_.prefer_node(nodes[reader], slots_offset(dimensions) + reader * each, each);
  }
  if (reserved) os::reserve(*descriptor_, 0, size), mapping_.populate();
  new (segment()) Preamble{dimensions};
  layout_ = Layout(segment());
  for (std::size_t i = 0; i < queues_.size(); ++i) layout_.receipts[i].released = kFirstCount;
  for (std::size_t i = 0; i < holds_.size(); ++i) layout_.slots[i].header.stamp = kFirstCount;
}

std::byte* Outbox::reserve(std::size_t size) {
  std::size_t offset = head_ & (ring_bytes_ - 1);
  start_ = head_;
  if (offset + size > lap_) {  // a payload is never split
    start_ += ring_bytes_ - offset;
    offset = 0;
  }
  if (start_ + size - tail_ > ring_bytes_) {
    // While it waits for room, only the slowest reader is polled.
    if (held_since_ && *held_since_ == refresh(slowest_)) return nullptr;
    tail_ = head_, held_since_.reset();
    for (std::size_t reader = 0; reader < queues_.size(); ++reader) {
      const Queue& queue = queues_[reader];
      if (queue.released == queue.posted || all_released(reader)) continue;
      const std::uint64_t held = holds_[reader * depth_ + (queue.released & (depth_ - 1))];
      if (held < tail_) tail_ = held, slowest_ = reader, held_since_ = queue.released;
    }
    if (start_ + size - tail_ > ring_bytes_) return nullptr;
  }
  return layout_.ring + offset;
}

}  // namespace coterie::shm
