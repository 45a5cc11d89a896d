// Reduces any number of arrays in the promised order.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "kernels/loops.hpp"

namespace coterie {

struct InstructionSet {
  std::string_view name;
  const Loops* loops;
};
// Those that this processor has, the best first.
const std::vector<InstructionSet>& instruction_sets();

// A partial result is one that will be reduced further. It is not divided yet, and for the 16-bit
// floats it is float32.
struct Operand {
  const std::byte* data;
  bool partial;
};

class Reduction {
 public:
  Reduction() = default;
  // Throws std::invalid_argument for a pair with no meaning. `divisor` is 1 except in an average.
  Reduction(Type type, Op op, int divisor, const Loops& loops = *instruction_sets()[0].loops);

  Reduction divided_by(int divisor) const {
    Reduction average = *this;
    average.divisor_ = divisor;
    return average;
  }

  bool widens() const { return widen_; }
  // The bytes that a partial result takes for `size` bytes of input.
  std::size_t partial_size(std::size_t size) const { return widen_ ? 2 * size : size; }

  // Combines adjacent operands, level by level, carrying an odd last one up, and writes the result
  // to each of `outputs`, which may be operands too. `size` counts bytes of the input's type.
  void reduce(std::span<const Operand> operands, std::span<std::byte* const> outputs,
              std::size_t size, bool partial) const;

 private:
  [[gnu::noinline]] void reduce_block(std::span<const Operand> operands,
                                      std::span<std::byte* const> outputs, std::size_t offset,
                                      std::size_t size, bool partial) const;

  Combine combine_ = nullptr;
  Divide divide_ = nullptr;
  Convert widen_ = nullptr;
  Convert narrow_ = nullptr;
  int divisor_ = 1;
  int item_shift_ = 0;
  bool logical_ = false;
};

}  // namespace coterie
