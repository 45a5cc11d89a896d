// A rank's own part of a window, and what requests do to it.
//
// Accumulates run in the process that owns the array, under a lock that no other process can hold.
// Atomics do too. But a rank that has the array mapped does its atomics and its small accumulates
// itself, with the processor's atomic instructions.
// The gate keeps the two apart, and its owner never waits at it.
#pragma once

#include <algorithm>
#include <optional>

#include "rma/copier.hpp"
#include "rma/queue.hpp"

namespace coterie::rma {

constexpr std::size_t kLargestAtomic = 16;

inline bool is_atomic(Verb verb) { return verb == Verb::kFetchAdd || verb == Verb::kCompareSwap; }

// Whether the processor can update an element in one step.
inline bool is_word(const std::byte* at, std::size_t size) {
  return size <= 8 && reinterpret_cast<std::uintptr_t>(at) % size == 0;
}

// Does an atomic, given its operand and the value that it expects. It is one step for a word.
void update(std::byte* at, std::size_t size, Type type, Verb verb, const std::byte* in,
            std::byte* old);

// Accumulates `size` bytes, in one step for each element that is a word.
void update_each(std::byte* at, std::size_t size, Type type, Op op, const std::byte* in);

// Words in the arena by which peers and the owner keep out of each other's way. A frozen peer may
// touch one at any time, so its memory never becomes anything else.
struct alignas(128) Latch {
  std::atomic<std::uint64_t> inside;  // peers at work
  std::atomic<std::uint64_t> closings;
  std::atomic<std::uint64_t> retirements;
  std::atomic<bool> reducing;  // the gate's: the owner is accumulating with plain stores
};

// One for each process, since windows and worlds may share an array.
class Latches {
 public:
  // The first use in a process is under the GIL.
  static Latches& get();

  Latch* take();
  void give_back(Latch* latch);

 private:
  const unsigned born_ = os::fork_count;
  std::mutex mutex_;
  std::vector<Latch*> free_;

 public:
  Latch* const gate = take();
  std::mutex updating;
};

class Memory {
 public:
  struct Axis {
    std::size_t length;
    std::ptrdiff_t stride;
  };

  // `type` is there for elements that can be computed with. Offsets count bytes in C order.
  Memory(std::byte* data, std::size_t item, std::vector<Axis> axes, std::optional<Type> type,
         bool writable);

  std::size_t item() const { return item_; }
  Type type() const { return type_.value_or(Type::kUInt8); }
  // All of it, if it is in one piece and may be written.
  std::span<std::byte> plain() const;
  // Where a range is, if the array is in one piece.
  std::byte* at(std::uint64_t offset) const { return outer_.empty() ? data_ + offset : nullptr; }
  bool overlaps(std::uint64_t offset, const std::byte* other, std::size_t size) const;

  bool admits(Verb verb, Op op, std::uint64_t offset, std::size_t size) const;
  // For what it admits. `in` has the data or the operands, and `out` gets what is read.
  // A copy is complete when the copier has finished.
  void perform(Verb verb, Op op, std::uint64_t offset, std::size_t size, const std::byte* in,
               std::byte* out, Copier& copier) const;

 private:
  template <class Visit>
  void for_each_run(std::uint64_t offset, std::size_t size, Visit visit) const;
  void accumulate(Op op, std::uint64_t offset, std::size_t size, const std::byte* in) const;

  std::byte* data_;
  std::size_t item_, run_, size_;
  std::vector<Axis> outer_;  // the axes along which the runs lie, the fastest first
  std::optional<Type> type_;
  bool writable_;
  Latches& latches_ = Latches::get();
};

}  // namespace coterie::rma
