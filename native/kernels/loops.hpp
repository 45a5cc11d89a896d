// The element-wise loops of one instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace coterie {

enum class Type : std::uint8_t {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
};

enum class Op : std::uint8_t { kSum, kProd, kMin, kMax, kAny, kAll, kBitAnd, kBitOr, kBitXor };

// out[i] = also[i] = a[i] op b[i]. `also` may be null. An output may be an input, but may not
// overlap one in any other way.
using Combine = void (*)(void* out, void* also, const void* a, const void* b, std::size_t count);
using Convert = void (*)(void* out, const void* in, std::size_t count);
using Divide = void (*)(void* out, const void* in, std::size_t count, int divisor);

struct Loops {
  // Null for a pair with no meaning. The 16-bit floats have none: they are widened first.
  Combine (*combine)(Type, Op);
  Divide (*divide)(Type);
  // To and from float32. Null for all but the 16-bit floats.
  Convert (*widen)(Type);
  Convert (*narrow)(Type);
  // These count bytes. The second uses stores that go past the cache, where there are such.
  Convert copy, stream;
};

extern const Loops baseline_loops;  // SSE2 on x86-64, NEON on aarch64
#if defined(__x86_64__)
extern const Loops avx2_loops;
extern const Loops avx512_loops;
#endif

}  // namespace coterie
