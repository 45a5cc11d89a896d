#include "kernels/reduction.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace coterie {
namespace {

// Intermediate results of this size stay in the first-level cache.
constexpr std::size_t kBlock = 2048;
// A reduce of n operands holds at most log2(n) + 1 intermediate results.
constexpr std::size_t kLevels = 24;

int item_shift(Type type) {
  constexpr int kShifts[] = {0, 0, 1, 2, 3, 0, 1, 2, 3, 1, 1, 2, 3, 3, 4};
  return kShifts[static_cast<int>(type)];
}

// Libraries turn on flush-to-zero or change the rounding of a thread (torch.set_flush_denormal,
// anything built with -ffast-math). Which rank reduces an element must not show in its bits.
class StandardFloats {
 public:
  StandardFloats() : saved_(get()) {
    if (saved_ & kUnusual) set(saved_ & ~kUnusual);
  }
  ~StandardFloats() {
    if (saved_ & kUnusual) set(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kUnusual = 0xe040;  // flush to zero, rounding, denormals are zero
  static std::uint64_t get() { return _mm_getcsr(); }
  static void set(std::uint64_t mode) { _mm_setcsr(mode); }
#else
  static constexpr std::uint64_t kUnusual = 0x1c00000;  // flush to zero, rounding
  static std::uint64_t get() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#endif
  const std::uint64_t saved_;
};

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> found = [] {
    std::vector<InstructionSet> sets;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.push_back({"avx512", &avx512_loops});
    }
    // F16C is older than AVX2, and every processor with the one has the other.
    if (__builtin_cpu_supports("avx2")) sets.push_back({"avx2", &avx2_loops});
    sets.push_back({"sse2", &baseline_loops});
#else
    sets.push_back({"neon", &baseline_loops});
#endif
    return sets;
  }();
  return found;
}

Reduction::Reduction(Type type, Op op, int divisor, const Loops& loops)
    : widen_(loops.widen(type)),
      narrow_(loops.narrow(type)),
      divisor_(divisor),
      item_shift_(item_shift(type)),
      logical_(op == Op::kAny || op == Op::kAll) {
  const Type accumulator = widen_ ? Type::kFloat32 : type;
  combine_ = loops.combine(accumulator, op);
  if (divisor != 1) divide_ = loops.divide(accumulator);
  if (!combine_ || (divisor != 1 && !divide_)) {
    throw std::invalid_argument("this reduction has no meaning for this type");
  }
}

void Reduction::reduce(std::span<const Operand> operands, std::span<std::byte* const> outputs,
                       std::size_t size, bool partial) const {
  const StandardFloats floats;
  if (operands.size() == 2 && outputs.size() <= 2 && !widen_ && (partial || !divide_)) {
    return combine_(outputs[0], outputs.size() == 2 ? outputs[1] : nullptr, operands[0].data,
                    operands[1].data, size >> item_shift_);
  }
  const std::size_t step = widen_ ? kBlock / 2 : kBlock;
  for (std::size_t offset = 0; offset < size; offset += step) {
    reduce_block(operands, outputs, offset, std::min(step, size - offset), partial);
  }
}

void Reduction::reduce_block(std::span<const Operand> operands, std::span<std::byte* const> outputs,
                             std::size_t offset, std::size_t size, bool partial) const {
  alignas(64) std::byte scratch[kLevels][kBlock];
  const std::size_t count = size >> item_shift_;
  const bool plain_ending = partial || (!widen_ && !divide_);
  const std::size_t out_offset = partial ? partial_size(offset) : offset;
  std::byte* const out = outputs[0] + out_offset;

  // The stack holds the results of complete subtrees, largest first. As in counting in binary,
  // operand n completes as many subtrees as n has trailing zeros. The last one closes them all.
  const std::byte* stack[kLevels];
  stack[0] = out;  // only a reduce of nothing would leave it so
  std::size_t depth = 0, written = 0;
  for (std::size_t n = 1; n <= operands.size(); ++n) {
    const Operand& operand = operands[n - 1];
    stack[depth] = operand.data + (operand.partial ? partial_size(offset) : offset);
    if (widen_ && !operand.partial) {
      widen_(scratch[depth], stack[depth], count);
      stack[depth] = scratch[depth];
    }
    const bool last = n == operands.size();
    for (std::size_t carry = n; depth > 0 && (last || carry % 2 == 0); carry /= 2, --depth) {
      std::byte* into = scratch[depth - 1];
      std::byte* also = nullptr;
      if (last && depth == 1 && plain_ending) {
        written = std::min<std::size_t>(outputs.size(), 2);
        into = out;
        if (written == 2) also = outputs[1] + out_offset;
      }
      combine_(into, also, stack[depth - 1], stack[depth], count);
      stack[depth - 1] = into;
    }
    ++depth;
  }

  const std::byte* result = stack[0];
  if (logical_ && operands.size() == 1) {
    combine_(scratch[0], nullptr, result, result, count);  // a lone 5 still has to become 1
    result = scratch[0];
  }
  if (divide_ && !partial) {
    divide_(scratch[0], result, count, divisor_);
    result = scratch[0];
  }
  if (narrow_ && !partial) {
    narrow_(out, result, count);
    result = out;
  }
  for (std::byte* output : outputs.subspan(written)) {
    std::byte* const to = output + out_offset;
    if (to != result) std::memcpy(to, result, partial ? partial_size(size) : size);
  }
}

}  // namespace coterie
