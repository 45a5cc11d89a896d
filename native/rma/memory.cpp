#include "rma/memory.hpp"

#include "kernels/dtype.hpp"

namespace coterie::rma {
namespace {

void reduce(const Reduction& reduction, std::byte* into, const std::byte* operand,
            std::size_t size) {
  const Operand operands[] = {{into, false}, {operand, false}};
  reduction.reduce(operands, {&into, 1}, size, false);
}

template <class Word, class Change>
void change_word(std::byte* at, std::byte* old, Change change) {
  std::atomic_ref word(*reinterpret_cast<Word*>(at));
  alignas(Word) std::byte value[sizeof(Word)];
  Word seen = word.load(), next;
  do {
    std::memcpy(value, &seen, sizeof seen);
    change(value);
    std::memcpy(&next, value, sizeof next);
  } while (next != seen && !word.compare_exchange_weak(seen, next));
  std::memcpy(old, &seen, sizeof seen);
}

// `change` alters the element that it is given, and may be asked more than once.
template <class Change>
void change_element(std::byte* at, std::size_t size, std::byte* old, Change change) {
  switch (is_word(at, size) ? size : 0) {
    case 1:
      return change_word<std::uint8_t>(at, old, change);
    case 2:
      return change_word<std::uint16_t>(at, old, change);
    case 4:
      return change_word<std::uint32_t>(at, old, change);
    case 8:
      return change_word<std::uint64_t>(at, old, change);
  }
  std::memcpy(old, at, size);
  change(at);
}

bool has_meaning(Type type, Op op) {
  const Loops& loops = *instruction_sets()[0].loops;
  return op <= Op::kBitXor && loops.combine(loops.widen(type) ? Type::kFloat32 : type, op);
}

}  // namespace

void update(std::byte* at, std::size_t size, Type type, Verb verb, const std::byte* in,
            std::byte* old) {
  if (verb == Verb::kCompareSwap) {
    return change_element(at, size, old, [&](std::byte* value) {
      if (std::memcmp(value, in + size, size) == 0) std::memcpy(value, in, size);
    });
  }
  const Reduction sum(type, Op::kSum, 1);
  change_element(at, size, old, [&](std::byte* value) { reduce(sum, value, in, size); });
}

void update_each(std::byte* at, std::size_t size, Type type, Op op, const std::byte* in) {
  const Reduction reduction(type, op, 1);
  const std::size_t item = DType::of(type).itemsize;
  std::byte old[kLargestAtomic];
  for (std::size_t i = 0; i < size; i += item) {
    change_element(at + i, item, old,
                   [&](std::byte* value) { reduce(reduction, value, in + i, item); });
  }
}

Latches& Latches::get() {
  static Latches* current = nullptr;
  if (!current || current->born_ != os::fork_count) current = new Latches;
  return *current;
}

Latch* Latches::take() {
  std::lock_guard lock(mutex_);
  if (free_.empty()) {
    auto* const page = reinterpret_cast<Latch*>(Arena::get().allocate(os::page_size()));
    for (std::size_t i = 0; i < os::page_size() / sizeof(Latch); ++i) free_.push_back(page + i);
  }
  Latch* const latch = free_.back();
  free_.pop_back();
  return latch;
}

void Latches::give_back(Latch* latch) {
  std::lock_guard lock(mutex_);
  free_.push_back(latch);
}

Memory::Memory(std::byte* data, std::size_t item, std::vector<Axis> axes, std::optional<Type> type,
               bool writable)
    : data_(data), item_(item), run_(item), size_(item), type_(type), writable_(writable) {
  for (; !axes.empty(); axes.pop_back()) {
    const Axis axis = axes.back();
    size_ *= axis.length;
    if (outer_.empty() && axis.stride == static_cast<std::ptrdiff_t>(run_)) {
      run_ *= axis.length;
    } else if (axis.length > 1) {
      outer_.push_back(axis);
    }
  }
}

std::span<std::byte> Memory::plain() const {
  return outer_.empty() && writable_ ? std::span(data_, size_) : std::span<std::byte>();
}

// `visit` gets a run's address, how much of the range lies before it, and its size.
template <class Visit>
void Memory::for_each_run(std::uint64_t offset, std::size_t size, Visit visit) const {
  if (outer_.empty()) return visit(data_ + offset, 0, size);
  for (std::size_t done = 0; done < size;) {
    const std::size_t within = (offset + done) % run_;
    std::byte* start = data_;
    for (std::size_t index = (offset + done) / run_; const Axis& axis : outer_) {
      start += static_cast<std::ptrdiff_t>(index % axis.length) * axis.stride;
      index /= axis.length;
    }
    const std::size_t length = std::min(run_ - within, size - done);
    visit(start + within, done, length);
    done += length;
  }
}

bool Memory::overlaps(std::uint64_t offset, const std::byte* other, std::size_t size) const {
  bool found = false;
  for_each_run(offset, size, [&](const std::byte* run, std::size_t, std::size_t length) {
    found |= run < other + size && other < run + length;
  });
  return found;
}

bool Memory::admits(Verb verb, Op op, std::uint64_t offset, std::size_t size) const {
  if (verb == Verb::kNotify) return size == 0;
  if (size == 0 || offset > size_ || size > size_ - offset) return false;
  if (verb == Verb::kRead) return true;
  if (verb == Verb::kWrite) return writable_;
  if (!writable_ || !type_ || offset % item_ || size % item_) return false;
  if (verb == Verb::kAccumulate) return has_meaning(*type_, op);
  return size == item_ &&
         (verb == Verb::kCompareSwap || (verb == Verb::kFetchAdd && has_meaning(*type_, Op::kSum)));
}

void Memory::perform(Verb verb, Op op, std::uint64_t offset, std::size_t size, const std::byte* in,
                     std::byte* out, Copier& copier) const {
  if (verb != Verb::kWrite && verb != Verb::kRead) copier.finish();
  if (verb == Verb::kAccumulate) return accumulate(op, offset, size, in);
  for_each_run(offset, size, [&](std::byte* run, std::size_t done, std::size_t length) {
    if (verb == Verb::kWrite) return copier.add(run, in + done, length);
    if (verb == Verb::kRead) return copier.add(out + done, run, length);
    std::lock_guard lock(latches_.updating);
    update(run, item_, *type_, verb, in, out);
  });
}

void Memory::accumulate(Op op, std::uint64_t offset, std::size_t size, const std::byte* in) const {
  const Reduction reduction(*type_, op, 1);
  Latch& gate = *latches_.gate;
  std::lock_guard lock(latches_.updating);
  // A peer counts itself in and then reads the flag, so one of the two sees the other.
  gate.reducing = true;
  const bool alone = gate.inside == 0;
  if (!alone) gate.reducing = false;  // that peer may be frozen, so go element by element
  for_each_run(offset, size, [&](std::byte* run, std::size_t done, std::size_t length) {
    alone ? reduce(reduction, run, in + done, length)
          : update_each(run, length, *type_, op, in + done);
  });
  gate.reducing.store(false, std::memory_order_release);
}

}  // namespace coterie::rma
