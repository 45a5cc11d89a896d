// A collective as the executor needs it: plans, and the memory that they work on.
#pragma once

#include "engine/plan.hpp"
#include "engine/task.hpp"
#include "kernels/reduction.hpp"
#include "os/list.hpp"

namespace coterie {

// A block's place in its buffer, in bytes.
struct Extent {
  std::size_t offset, size;
};
using Extents = SmallVector<Extent, 2>;

// Appends `count` even slices of `size` bytes, cut between cache lines.
inline void slice_evenly(std::size_t size, int count, Extents& slices) {
  const std::size_t each = round_up((size + count - 1) / count, 64);
  for (int i = 0; i < count; ++i) {
    const std::size_t start = std::min(i * each, size);
    slices.push_back({start, std::min(each, size - start)});
  }
}

// What a plan does if its output is its input. Any other overlap is always undone by a copy.
enum class Aliasing : std::uint8_t { kCopyFirst, kOverwrites, kLeavesAlone };

// One plan applied to memory.
struct Part {
  enum class Role : std::uint8_t {
    kData,
    kChecksum,  // a result other than zero means that the ranks disagree
    kExact,     // it runs only if the flags of agreed_flags.hpp call for it
  };

  Part() {}

  const Plan* plan = nullptr;
  const Plan* shared_plan = nullptr;  // tried first by a rank whose arrays are shared
  Reduction reduction;
  Role role = Role::kData;
  Aliasing aliasing = Aliasing::kCopyFirst;

  // Without `in` or `out`, the offsets of their blocks are addresses.
  const std::byte* in = nullptr;
  std::byte* out = nullptr;
  std::size_t in_size = 0, out_size = 0;
  Extents in_blocks, out_blocks;
  os::Memory own;  // where blocks arrive that have no other place
};

struct Collective : Task, List<Collective>::Link {
  std::size_t part_count() const { return 1 + rest.size(); }
  Part& part(std::size_t i) { return i ? rest[i - 1] : first; }

  // Gives offsets to the part's output blocks, whose lengths have arrived, and returns their base.
  virtual std::byte* place(Part& part) = 0;
  // All its data is there. The task is done when this returns.
  virtual void complete() {}

  Part first;
  std::vector<Part> rest;
  std::uint32_t flags = 0;  // as in agreed_flags.hpp
  Descriptors sent, arrived;
  Extents sent_blocks, arrived_blocks;
  bool ran_exact_part = false;
  bool is_queued = false;  // the engine's
};

}  // namespace coterie
