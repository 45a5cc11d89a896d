// NumPy allocators that keep a few large freed blocks, since fresh pages cost more than a call.
#pragma once

#include "python/interpreter.hpp"

namespace coterie {

// From here up, malloc asks the kernel for fresh pages every time.
constexpr std::size_t kLeastRecycledResult = 32 << 20;

// While one lives, the large arrays that this thread makes reuse the memory of earlier ones.
// An allocator that the program has chosen stays in force.
class RecyclingResults {
 public:
  RecyclingResults();
  ~RecyclingResults();

 private:
  nb::object replaced_;
};

}  // namespace coterie
