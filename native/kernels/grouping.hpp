// Row numbers sorted into groups of equal ones, and the sums of their values.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/reduction.hpp"

namespace coterie::sparse {

using Rows = std::span<const std::int64_t>;

// The values that go with one list of rows. Lists are the leaves of a binary tree, and the bits of
// `path` lead to this one, so paths must increase from list to list.
struct Addend {
  const std::byte* values;
  std::uint64_t path;
};

class Grouping {
 public:
  explicit Grouping(std::span<const Rows> lists);

  const std::vector<std::size_t>& lengths() const { return lengths_; }
  std::size_t entries() const { return entries_; }
  std::size_t groups() const { return groups_; }
  // Whether the entries were distinct and in order as they came.
  bool was_merged() const { return was_sorted_ && groups_ == entries_; }

  // Each group's row, in increasing order.
  void write_rows(std::int64_t* out) const;
  // Each entry's group.
  void write_groups(std::int64_t* out) const;
  // Fills `out` with the sums, of `width` bytes each, of the groups from row `first` on. The
  // entries of one list are added from the left, and lists as their tree says. If there is a
  // `zero`, it is added to a lone entry.
  void write_sums(const Reduction& reduction, std::span<const Addend> addends, std::size_t width,
                  const std::byte* zero, std::uint64_t first, std::span<std::byte> out) const;

 private:
  // `origin` has the entry's list above its index there, which takes `index_bits_`.
  template <class Word>
  struct Entry {
    Word row, origin;
  };
  template <class Word>
  using Entries = std::unique_ptr<Entry<Word>[]>;

  template <class Word>
  Entries<Word> sorted(std::span<const Rows> lists, int row_bits);
  template <class Use>
  void with_entries(Use use) const;

  std::vector<std::size_t> lengths_;
  std::size_t entries_ = 0, groups_ = 0;
  int index_bits_ = 0;
  bool was_sorted_ = true;
  Entries<std::uint32_t> narrow_;  // if they fit, as sorting then moves half the bytes
  Entries<std::uint64_t> wide_;
};

}  // namespace coterie::sparse
