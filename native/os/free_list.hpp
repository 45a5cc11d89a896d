// Which parts of a range of offsets are free, for first-fit allocation.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

namespace coterie {

class FreeList {
 public:
  explicit FreeList(std::uint64_t size) : holes_{{0, size}} {}

  // The lowest offset with so much room. Nothing is used up until `take`.
  std::optional<std::uint64_t> find(std::uint64_t size) const {
    const auto hole = std::ranges::find_if(holes_, [&](Hole each) { return each.size >= size; });
    return hole == holes_.end() ? std::nullopt : std::optional(hole->offset);
  }
  // `offset` is what `find` has just given.
  void take(std::uint64_t offset, std::uint64_t size) {
    const auto hole = from(offset);
    hole->offset += size;
    if ((hole->size -= size) == 0) holes_.erase(hole);
  }
  void give_back(std::uint64_t offset, std::uint64_t size) {
    auto hole = from(offset);
    if (hole != holes_.end() && hole->offset == offset + size) {
      *hole = {offset, size + hole->size};
    } else {
      hole = holes_.insert(hole, {offset, size});
    }
    if (hole == holes_.begin() || hole[-1].offset + hole[-1].size != offset) return;
    hole[-1].size += hole->size;
    holes_.erase(hole);
  }

 private:
  struct Hole {
    std::uint64_t offset, size;
  };
  std::vector<Hole>::iterator from(std::uint64_t offset) {
    return std::ranges::lower_bound(holes_, offset, {}, &Hole::offset);
  }

  std::vector<Hole> holes_;  // in order, and no two adjacent
};

}  // namespace coterie
