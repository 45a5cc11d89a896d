// The shared-memory transport: one writer, any number of readers, no system calls.
//
// An outbox is a segment with a queue of slots for each reader and one ring of bytes for them all.
// A slot holds a header, whose stamp is the ready flag, and a small payload. A larger payload is
// written to the ring once, however many read it, or for a single reader to a pair buffer.
#pragma once

#include <cstring>
#include <optional>
#include <vector>

#include "kernels/copy.hpp"
#include "os/os.hpp"
#include "transport/message.hpp"
#include "transport/pair_buffers.hpp"

namespace coterie::shm {

// Two cache lines, because processors fetch them in pairs.
constexpr std::size_t kApart = 128;
constexpr std::size_t kInlineBytes = kApart - sizeof(Header);

struct alignas(kApart) Slot {
  Header header;
  std::byte payload[kInlineBytes];
};

// `depth`, the slots for each reader, and `ring_bytes` are powers of two. `pair_buffer_bytes` may
// be zero.
struct Dimensions {
  std::uint64_t readers, depth, ring_bytes, pair_buffer_bytes;
};

struct alignas(kApart) Preamble : Dimensions {
  std::atomic<bool> revoked;     // whatever was lent may have changed since
  std::atomic<bool> wants_room;  // the writer is going to sleep until a reader lets go
};

struct alignas(kApart) Receipt {
  std::atomic<std::uint32_t> released;
};

struct Layout {
  Layout() = default;
  explicit Layout(std::byte* segment);
  static std::size_t size(const Dimensions& dimensions);
  std::byte* pair_buffers(std::size_t reader) const;

  Preamble* preamble = nullptr;
  Receipt* receipts = nullptr;
  Slot* slots = nullptr;
  std::byte* ring = nullptr;
};

// One reader's view of an outbox.
class Inbox {
 public:
  Inbox() = default;
  Inbox(std::byte* segment, std::size_t reader);
  explicit operator bool() const { return slots_; }

  const Slot* peek(int polls) const {
    Slot& slot = slots_[released_ & mask_];
    const std::atomic_ref stamp(slot.header.stamp);
    for (const std::uint32_t next = released_ + 1;; os::relax()) {
      if (stamp.load(std::memory_order_acquire) == next) return &slot;
      if (--polls <= 0) return nullptr;
    }
  }
  void prefetch_second() const { __builtin_prefetch(&slots_[(released_ + 1) & mask_]); }
  const std::byte* ring() const { return ring_; }
  std::byte* pair_buffers() const { return pair_buffers_; }
  // Release order keeps the reads of the payload before the writer's next use of its place.
  void release() { receipt_->released.store(++released_, std::memory_order_release); }

  bool writer_wants_room() const { return preamble_->wants_room.load(std::memory_order_relaxed); }
  // Asked after reading lent memory: the fence keeps those reads before this one.
  bool revoked() const {
    std::atomic_thread_fence(std::memory_order_acquire);
    return preamble_->revoked.load(std::memory_order_relaxed);
  }

 private:
  Slot* slots_ = nullptr;
  const std::byte* ring_ = nullptr;
  std::byte* pair_buffers_ = nullptr;
  Receipt* receipt_ = nullptr;
  Preamble* preamble_ = nullptr;
  std::uint32_t mask_ = 0;
  std::uint32_t released_ = kFirstCount;
};

class Outbox {
 public:
  // Unless `reserved`, pages are taken only when they are used.
  // `nodes` has the NUMA node of each reader that is on another than this rank, or -1.
  Outbox(const Dimensions& dimensions, bool reserved, std::span<const int> nodes);

  std::byte* segment() const { return mapping_.data(); }
  std::byte* pair_buffers(std::size_t reader) const { return layout_.pair_buffers(reader); }
  // For passing to the readers. The outbox itself doesn't keep it open.
  os::SharedFd take_descriptor() { return std::move(descriptor_); }

  bool has_slot(std::size_t reader) {
    Queue& queue = queues_[reader];
    return queue.posted - queue.released < depth_ || queue.posted - refresh(reader) < depth_;
  }
  bool all_released(std::size_t reader) { return queues_[reader].posted == refresh(reader); }

  // Room in the ring for the next payload, or null while `slowest()` holds on to it.
  // Nothing is used up until `commit`.
  std::byte* reserve(std::size_t size);
  // Goes back to the start of the ring, which may still be in the cache: now, if `size` bytes fit
  // there, and from then on after each `lap`.
  void rewind(std::size_t size, std::size_t lap) {
    lap_ = std::min(lap, ring_bytes_);
    if ((head_ & (ring_bytes_ - 1)) > size) head_ = round_up(head_, ring_bytes_);
  }
  std::size_t slowest() const { return slowest_; }
  std::uint64_t reserved_offset() const { return start_ & (ring_bytes_ - 1); }
  void commit(std::size_t size) { head_ = start_ + round_up(size, kApart); }

  // Needs `has_slot`. `trailer` is what goes behind the header: a payload, or where that is.
  void post(std::size_t reader, const Header& header, const void* trailer, std::size_t length) {
    Queue& queue = queues_[reader];
    const std::size_t index = reader * depth_ + (queue.posted & (depth_ - 1));
    holds_[index] = head_;
    Slot& slot = layout_.slots[index];
    // The reader polls this line. Stores in one burst take it from that core only once.
    copy_short(slot.payload, trailer, length);
    slot.header.call = header.call;
    slot.header.flags = header.flags;
    slot.header.signature = header.signature;
    slot.header.total = header.total;
    // Assigning to the bit fields would first read the line, which is a trip to the reader's core.
    const std::uint32_t both = header.size | static_cast<std::uint32_t>(header.location) << 24;
    std::memcpy(reinterpret_cast<std::byte*>(&slot) + offsetof(Header, stamp) - 4, &both, 4);
    std::atomic_ref(slot.header.stamp).store(++queue.posted, std::memory_order_release);
  }

  // Takes the lines of the next two slots from the reader's cache ahead of time.
  void claim_slots(std::size_t reader) const {
    const std::uint32_t next = queues_[reader].posted;
    for (const std::uint32_t each : {next, next + 1}) {
      os::prefetch_to_write(&layout_.slots[reader * depth_ + (each & (depth_ - 1))]);
    }
  }

  void want_room(bool wanted) { layout_.preamble->wants_room = wanted; }
  void revoke() {
    layout_.preamble->revoked = true;
    std::atomic_thread_fence(std::memory_order_seq_cst);  // before the owner's next plain store
  }

 private:
  struct Queue {
    std::uint32_t posted = kFirstCount;
    std::uint32_t released = kFirstCount;  // as last seen: reading the receipt is a cache miss
  };
  std::uint32_t refresh(std::size_t reader) {
    return queues_[reader].released =
               layout_.receipts[reader].released.load(std::memory_order_acquire);
  }

  os::SharedFd descriptor_;
  os::Mapping mapping_;
  Layout layout_;
  const std::size_t depth_, ring_bytes_;
  std::size_t lap_ = ring_bytes_;
  std::vector<Queue> queues_;
  // Positions count all bytes ever put in the ring. Everything before `tail_` is released.
  std::uint64_t tail_ = 0, head_ = 0, start_ = 0;
  // For each slot, the head when it was posted: it and later slots use nothing before that.
  std::vector<std::uint64_t> holds_;
  std::size_t slowest_ = 0;
  std::optional<std::uint32_t> held_since_;  // what that one had released when it set the tail
};

}  // namespace coterie::shm
