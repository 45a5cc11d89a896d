#include "kernels/grouping.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <stdexcept>

#include "os/os.hpp"

namespace coterie::sparse {
namespace {

// With more buckets, the places that a pass writes to would not fit the first-level cache.
constexpr int kWidestDigit = 11;
constexpr std::size_t kFewestForRadix = 32;
// Values are read in the order of their rows, which the processor can't foresee.
constexpr std::size_t kFitsCache = 256 << 10, kBytesAhead = 4096, kMostAhead = 32, kLine = 64;

// Inlined by force: the compiler drops a call to a function that only prefetches.
[[gnu::always_inline]] inline void prefetch(const std::byte* start, std::size_t size) {
  for (std::size_t at = 0; at < size; at += kLine) __builtin_prefetch(start + at);
  __builtin_prefetch(start + size - 1);
}

// Stable, and linear in the number of entries. Digits that are the same in all take no pass.
template <class Entry>
void radix_sort(std::unique_ptr<Entry[]>& entries, std::size_t count, int bits) {
  // Nor should there be many more buckets than entries.
  const int widest = std::min<int>(std::bit_width(count), kWidestDigit);
  const int passes = (bits + widest - 1) / widest;
  const int digit = (bits + passes - 1) / passes;
  const std::size_t mask = (std::size_t{1} << digit) - 1;
  auto spare = std::make_unique_for_overwrite<Entry[]>(count);
  std::vector<std::size_t> next(mask + 1);
  for (int shift = 0; shift < bits; shift += digit) {
    const std::span from(entries.get(), count);
    std::ranges::fill(next, 0);
    for (const Entry& entry : from) ++next[entry.row >> shift & mask];
    if (next[from[0].row >> shift & mask] == count) continue;
    std::exclusive_scan(next.begin(), next.end(), next.begin(), std::size_t{0});
    for (const Entry& entry : from) spare[next[entry.row >> shift & mask]++] = entry;
    entries.swap(spare);
  }
}

// Adds up one row's operands as they come, each at the level of the tree where it meets the last.
class Adder {
 public:
  Adder(const Reduction& reduction, std::size_t width, std::size_t lists)
      : reduction_(reduction),
        width_(width),
        stride_(round_up(reduction.partial_size(width), kLine)),
        // Levels fall strictly along the stack, and a list opens at most one.
        scratch_(os::allocate(stride_ * std::min(lists + 1, kDeepest))) {}

  void push(const std::byte* value, int level) {
    while (depth_ > 1 && levels_[depth_ - 1] <= level) reduce_top();
    levels_[depth_] = level;
    stack_[depth_++] = {value, false};
  }
  bool is_lone() const { return depth_ == 1; }
  void finish(std::byte* out) {
    if (is_lone()) return void(std::memcpy(out, stack_[--depth_].data, width_));
    while (depth_ > 2) reduce_top();
    reduction_.reduce({stack_, std::exchange(depth_, 0)}, {&out, 1}, width_, false);
  }

 private:
  static constexpr std::size_t kDeepest = 66;

  void reduce_top() {
    --depth_;
    std::byte* const into = scratch_.get() + (depth_ - 1) * stride_;
    reduction_.reduce({stack_ + depth_ - 1, 2}, {&into, 1}, width_, true);
    stack_[depth_ - 1] = {into, true};
  }

  const Reduction& reduction_;
  const std::size_t width_, stride_;
  const os::Memory scratch_;
  Operand stack_[kDeepest];
  int levels_[kDeepest];
  std::size_t depth_ = 0;
};

}  // namespace

Grouping::Grouping(std::span<const Rows> lists) {
  std::uint64_t row_bits = 0;
  for (const Rows& list : lists) {
    lengths_.push_back(list.size());
    entries_ += list.size();
    index_bits_ = std::max<int>(index_bits_, std::bit_width(list.size()));
    for (const std::int64_t row : list) row_bits |= row;
  }
  const int bits = std::max<int>(std::bit_width(row_bits), 1);
  if (bits <= 32 && index_bits_ + std::bit_width(lists.size()) <= 32) {
    narrow_ = sorted<std::uint32_t>(lists, bits);
  } else {
    wide_ = sorted<std::uint64_t>(lists, bits);
  }
}

template <class Word>
Grouping::Entries<Word> Grouping::sorted(std::span<const Rows> lists, int row_bits) {
  auto entries = std::make_unique_for_overwrite<Entry<Word>[]>(entries_);
  Entry<Word>* next = entries.get();
  for (std::size_t list = 0; list < lists.size(); ++list) {
    Word origin = list << index_bits_;
    for (const std::int64_t row : lists[list]) *next++ = {static_cast<Word>(row), origin++};
  }
  was_sorted_ = std::ranges::is_sorted(entries.get(), next, {}, &Entry<Word>::row);
  if (!was_sorted_ && entries_ < kFewestForRadix) {
    std::ranges::sort(entries.get(), next, {},
                      [](Entry<Word> entry) { return std::pair(entry.row, entry.origin); });
  } else if (!was_sorted_) {
    radix_sort(entries, entries_, row_bits);
  }
  std::size_t groups = entries_ > 0;
  for (std::size_t i = 1; i < entries_; ++i) groups += entries[i].row != entries[i - 1].row;
  groups_ = groups;
  return entries;
}

template <class Use>
void Grouping::with_entries(Use use) const {
  if (entries_ == 0) return;
  narrow_ ? use(std::span(narrow_.get(), entries_)) : use(std::span(wide_.get(), entries_));
}

void Grouping::write_rows(std::int64_t* out) const {
  with_entries([&](auto entries) {
    *out = entries[0].row;
    for (std::size_t i = 1; i < entries.size(); ++i) {
      *(out += entries[i].row != entries[i - 1].row) = entries[i].row;
    }
  });
}

void Grouping::write_groups(std::int64_t* out) const {
  std::vector<std::size_t> starts(lengths_.size());
  std::exclusive_scan(lengths_.begin(), lengths_.end(), starts.begin(), std::size_t{0});
  const std::uint64_t index_mask = (std::uint64_t{1} << index_bits_) - 1;
  with_entries([&](auto entries) {
    std::int64_t group = 0;
    for (std::size_t i = 0; i < entries.size(); ++i) {
      group += i > 0 && entries[i].row != entries[i - 1].row;
      const std::uint64_t origin = entries[i].origin;
      out[starts[origin >> index_bits_] + (origin & index_mask)] = group;
    }
  });
}

void Grouping::write_sums(const Reduction& reduction, std::span<const Addend> addends,
                          std::size_t width, const std::byte* zero, std::uint64_t first,
                          std::span<std::byte> out) const {
  if (out.empty()) return;
  const std::uint64_t index_mask = (std::uint64_t{1} << index_bits_) - 1;
  const std::size_t fetched = std::min(width, kBytesAhead / 4);
  const std::size_t ahead = std::min(kBytesAhead / fetched, kMostAhead);
  const bool is_large = entries_ * width > kFitsCache;
  const auto addend = [&](std::uint64_t origin) { return addends[origin >> index_bits_]; };
  const auto value = [&](std::uint64_t origin) {
    return addend(origin).values + (origin & index_mask) * width;
  };
  Adder adder(reduction, width, addends.size());
  with_entries([&](auto entries) {
    const auto start = std::ranges::partition_point(entries, [&](auto e) { return e.row < first; });
    std::uint64_t last_path = 0;
    for (std::size_t i = start - entries.begin(); i < entries.size() && !out.empty(); ++i) {
      if (is_large && i + ahead < entries.size())
        prefetch(value(entries[i + ahead].origin), fetched);
      const std::uint64_t path = addend(entries[i].origin).path;
      adder.push(value(entries[i].origin), std::bit_width(path ^ std::exchange(last_path, path)));
      if (i + 1 < entries.size() && entries[i + 1].row == entries[i].row) continue;
      if (zero && adder.is_lone()) adder.push(zero, 0);
      if (is_large && ahead * width < out.size()) prefetch(&out[ahead * width], fetched);
      adder.finish(out.data());
      out = out.subspan(width);
    }
  });
  if (!out.empty()) throw std::logic_error("there are fewer rows than sums were asked for");
}

}  // namespace coterie::sparse
