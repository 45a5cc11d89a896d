// The blocks that a rank passes on for others in one call, and the bundles that they travel in.
// coterie/_plans/bundles.py says what those are for.
#pragma once

#include "engine/collective.hpp"

namespace coterie {

// An extent's offset is an address, or 0 for a block of which only the length is here.
class HeldBlocks {
 public:
  Extent* begin(std::size_t count) { return blocks_.assign(count, {}), blocks_.data(); }
  void clear() { blocks_ = {}, memory_.clear(); }
  Extent& operator[](int index) { return blocks_[index]; }

  // Finds memory for a block whose length is known.
  std::byte* place(int index);
  void pack(int bundle, std::span<const Extent> blocks);
  // Returns false if the bundle is not one of so many blocks.
  bool unpack(int bundle, std::span<const Source> blocks);

 private:
  std::vector<Extent> blocks_;
  std::vector<os::Memory> memory_;
};

}  // namespace coterie
