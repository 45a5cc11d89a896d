// A call as an adapter makes it. Lengths, counts and tags are all run-time values.
#pragma once

#include <stdexcept>
#include <vector>

#include "communicator/array.hpp"

namespace coterie {

// A mistake of the caller's. Python's TypeError and ValueError are the two kinds.
struct BadArgument : std::invalid_argument {
  enum Sort { kType, kValue };
  BadArgument(Sort which, const std::string& words) : std::invalid_argument(words), sort(which) {}

  Sort sort;
};

[[noreturn, gnu::noinline]] inline void complain(const char* complaint) {
  throw BadArgument(BadArgument::kValue, complaint);
}
COTERIE_HOT inline void require(bool condition, const char* complaint) {
  if (!condition) complain(complaint);
}

struct Call {
  Kind kind;
  ReduceOp op = ReduceOp::kSum;
  int peer = 0;  // the root, or a message's other end; -1 is anyone
  std::int64_t tag = 0, by = 0;
  int axis = 0, concat_axis = 0;
  bool any_tag = false, exclusive = false, periodic = false, synchronous = false;
  // `out` may be longer than the rows that arrive. A receive then takes the bytes of any array.
  bool loose = false;

  // A reduction needs `out` on each rank that gets a result. Without it, any other call finds
  // memory for what arrives. The calls on objects take their pickles as arrays of bytes.
  Array in, out;
  // Instead of the descriptor of `in`, or in a receive of `out`: see descriptor::kSparse.
  std::string_view descriptor;
};

struct CollectiveCall : Call {
  // Of rows, for each rank. If empty, they are cut as evenly as they can be.
  SmallVector<std::int64_t, 4> counts;
  // Unless it is empty, the rows that must arrive from each rank.
  std::span<const std::int64_t> out_counts;
  // Instead of `in` and `out`, in the calls on lists. Wherever `in` is cut or `out` is joined, its
  // blocks may be given as a list of vectors.
  std::vector<Array> ins, outs;
  SmallVector<int, 4> targets, sources;  // of an exchange's
  // Words that all ranks must give alike, and that errors show after the call. They last for ever.
  const char* remark = nullptr;
  // For Python's numbers: flags of engine/agreed_flags.hpp, and what all ranks then get from this
  // one, if the flags call for that.
  std::uint32_t number_flags = 0;
  std::span<const std::byte> exact;
};

}  // namespace coterie
