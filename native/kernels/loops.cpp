// Compiled once for each instruction set, as plain loops for the compiler to vectorise.
//
// Everything here has internal linkage and calls no inline library function: the linker keeps one
// copy of such a function, and it could be the one with instructions that this machine lacks.
#include "kernels/loops.hpp"

#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace coterie {
namespace {

using std::size_t, std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t;

template <class T>
constexpr bool kFloat = std::is_floating_point_v<T>;
template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <class T>
Bits<T> bits(T value) {
  return __builtin_bit_cast(Bits<T>, value);
}

template <class T>
constexpr T kNaN = static_cast<T>(__builtin_nan(""));

// Which NaN an instruction returns depends on the order of its operands, which the compiler may
// swap between a loop's body and its tail, and on the processor. So every NaN becomes the same one.
template <class T>
T canonical(T value) {
  if constexpr (kFloat<T>) return value != value ? kNaN<T> : value;
  return value;
}

template <class T>
struct Complex {
  T real, imag;
};

template <class T>
bool truth(T value) {
  return value != 0;
}

struct Sum {
  template <class T>
  static T apply(T a, T b) {
    return canonical(static_cast<T>(a + b));
  }
  template <class T>
  static Complex<T> apply(Complex<T> a, Complex<T> b) {
    return {apply(a.real, b.real), apply(a.imag, b.imag)};
  }
};

struct Prod {
  template <class T>
  static T apply(T a, T b) {
    // Narrow unsigned types would be promoted to int, whose overflow is undefined.
    if constexpr (sizeof(T) < 4) return static_cast<T>(uint32_t{a} * b);
    return canonical(static_cast<T>(a * b));
  }
  template <class T>
  static Complex<T> apply(Complex<T> a, Complex<T> b) {
    // Volatile because some compilers fuse this pattern even with contraction turned off.
    const volatile T rr = a.real * b.real, ii = a.imag * b.imag;
    const volatile T ri = a.real * b.imag, ir = a.imag * b.real;
    return {canonical<T>(rr - ii), canonical<T>(ri + ir)};
  }
};

template <bool kMin>
struct Extreme {
  template <class T>
  static T apply(T a, T b) {
    const T one = (kMin ? a < b : a > b) ? a : b;
    if constexpr (kFloat<T>) {
      // The two orders differ only for zeros, where the sign bit decides, and for NaNs.
      const T other = (kMin ? b < a : b > a) ? b : a;
      const T both =
          __builtin_bit_cast(T, kMin ? bits(one) | bits(other) : bits(one) & bits(other));
      return __builtin_isunordered(a, b) ? kNaN<T> : both;
    }
    return one;
  }
};

template <bool kAny>
struct Logical {
  template <class T>
  static T apply(T a, T b) {
    const bool one = truth(a), other = truth(b);
    return (kAny ? one | other : one & other) ? 1 : 0;
  }
};

struct Differ {
  static uint8_t apply(uint8_t a, uint8_t b) { return truth(a) != truth(b); }
};

template <Op kOp>
struct Bitwise {
  template <class T>
  static T apply(T a, T b) {
    return kOp == Op::kBitAnd ? a & b : kOp == Op::kBitOr ? a | b : a ^ b;
  }
};

// An output that is an input is safe to vectorise, but would fail the compiler's overlap check.
#if defined(__clang__)
#define COTERIE_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define COTERIE_INDEPENDENT _Pragma("GCC ivdep")
#endif

template <class T, class F, bool kTwice>
void combine_into(T* first, T* second, const T* x, const T* y, size_t count) {
  const auto run = [&](size_t from, size_t to) {
    COTERIE_INDEPENDENT
    for (size_t i = from; i < to; ++i) {
      const T result = F::apply(x[i], y[i]);
      first[i] = result;
      if constexpr (kTwice) second[i] = result;
    }
  };
  // The processor's own prefetcher stops at the end of each page.
  constexpr size_t kLine = 64 / sizeof(T), kRun = 4 * kLine, kAhead = 32 * kLine;
  size_t done = 0;
  for (; done + kRun <= count; done += kRun) {
    // What lies beyond the end may be another core's to write next.
    if (done + kAhead + kRun <= count) {
      for (size_t i = done + kAhead; i < done + kAhead + kRun; i += kLine) {
        __builtin_prefetch(x + i);
        __builtin_prefetch(y + i);
      }
    }
    run(done, done + kRun);
  }
  run(done, count);
}

template <class T, class F>
void combine(void* out, void* also, const void* a, const void* b, size_t count) {
  (also ? combine_into<T, F, true>
        : combine_into<T, F, false>)(static_cast<T*>(out), static_cast<T*>(also),
                                     static_cast<const T*>(a), static_cast<const T*>(b), count);
}

// `Ordered` compares, and `T` does the rest: for integers it is unsigned, so that it wraps.
template <class T, class Ordered = T>
Combine for_reals(Op op) {
  switch (op) {
    case Op::kSum:
      return combine<T, Sum>;
    case Op::kProd:
      return combine<T, Prod>;
    case Op::kMin:
      return combine<Ordered, Extreme<true>>;
    case Op::kMax:
      return combine<Ordered, Extreme<false>>;
    case Op::kAny:
      return combine<T, Logical<true>>;
    case Op::kAll:
      return combine<T, Logical<false>>;
    default:
      break;
  }
  if constexpr (!kFloat<T>) {
    if (op == Op::kBitAnd) return combine<T, Bitwise<Op::kBitAnd>>;
    if (op == Op::kBitOr) return combine<T, Bitwise<Op::kBitOr>>;
    return combine<T, Bitwise<Op::kBitXor>>;
  }
  return nullptr;
}

template <class T>
Combine for_complex(Op op) {
  if (op == Op::kSum) return combine<Complex<T>, Sum>;
  return op == Op::kProd ? combine<Complex<T>, Prod> : nullptr;
}

Combine for_bool(Op op) {
  if (op == Op::kSum) return nullptr;
  if (op == Op::kBitXor) return combine<uint8_t, Differ>;
  const bool any = op == Op::kAny || op == Op::kMax || op == Op::kBitOr;
  return for_reals<uint8_t>(any ? Op::kAny : Op::kAll);
}

Combine find_combine(Type type, Op op) {
  switch (type) {
    case Type::kBool:
      return for_bool(op);
    case Type::kInt8:
      return for_reals<uint8_t, std::int8_t>(op);
    case Type::kInt16:
      return for_reals<uint16_t, std::int16_t>(op);
    case Type::kInt32:
      return for_reals<uint32_t, std::int32_t>(op);
    case Type::kInt64:
      return for_reals<uint64_t, std::int64_t>(op);
    case Type::kUInt8:
      return for_reals<uint8_t>(op);
    case Type::kUInt16:
      return for_reals<uint16_t>(op);
    case Type::kUInt32:
      return for_reals<uint32_t>(op);
    case Type::kUInt64:
      return for_reals<uint64_t>(op);
    case Type::kFloat32:
      return for_reals<float>(op);
    case Type::kFloat64:
      return for_reals<double>(op);
    case Type::kComplex64:
      return for_complex<float>(op);
    case Type::kComplex128:
      return for_complex<double>(op);
    default:
      return nullptr;
  }
}

template <class T, size_t kParts>
void divide(void* out, const void* in, size_t count, int divisor) {
  const size_t parts = count * kParts;
  COTERIE_INDEPENDENT
  for (size_t i = 0; i < parts; ++i) {
    static_cast<T*>(out)[i] = canonical(static_cast<const T*>(in)[i] / static_cast<T>(divisor));
  }
}

Divide find_divide(Type type) {
  switch (type) {
    case Type::kFloat32:
      return divide<float, 1>;
    case Type::kFloat64:
      return divide<double, 1>;
    case Type::kComplex64:
      return divide<float, 2>;
    case Type::kComplex128:
      return divide<double, 2>;
    default:
      return nullptr;
  }
}

float from_bits(uint32_t value) { return __builtin_bit_cast(float, value); }

// Drops the low `shift` bits, rounding to nearest and ties to even.
uint32_t round_off(uint32_t value, int shift) {
  return (value + (1u << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift;
}

float widen_bfloat16(uint16_t value) { return from_bits(uint32_t{value} << 16); }

uint16_t narrow_bfloat16(float value) { return round_off(bits(canonical(value)), 16); }

constexpr uint32_t kHalfRebias = (127 - 15) << 23;

float widen_float16(uint16_t value) {
  const uint32_t sign = (value & 0x8000u) << 16, rest = value & 0x7fffu;
  if (rest < 0x400) return from_bits(sign | bits(static_cast<float>(rest) * 0x1p-24f));
  return from_bits(sign | ((rest << 13) + (rest >= 0x7c00 ? 2 * kHalfRebias : kHalfRebias)));
}

uint16_t narrow_float16(float value) {
  if (value != value) return 0x7e00;
  const uint32_t sign = (bits(value) >> 16) & 0x8000u, rest = bits(value) & 0x7fffffffu;
  if (rest >= bits(65536.0f)) return sign | 0x7c00;
  // Floats near 0.5 are spaced as subnormal halves are, so this addition does the rounding.
  if (rest < bits(0x1p-14f)) return sign | (bits(from_bits(rest) + 0.5f) - bits(0.5f));
  return sign | round_off(rest - kHalfRebias, 13);
}

template <class To, class From, To (*kOne)(From)>
void convert(void* out, const void* in, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    static_cast<To*>(out)[i] = kOne(static_cast<const From*>(in)[i]);
  }
}

void widen_halves(void* out, const void* in, size_t count) {
  auto* to = static_cast<float*>(out);
  auto* from = static_cast<const uint16_t*>(in);
#if defined(__F16C__)
  for (; count >= 8; count -= 8, to += 8, from += 8) {
    _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  }
#endif
  convert<float, uint16_t, widen_float16>(to, from, count);
}

void narrow_halves(void* out, const void* in, size_t count) {
  auto* to = static_cast<uint16_t*>(out);
  auto* from = static_cast<const float*>(in);
#if defined(__F16C__)
  for (; count >= 8; count -= 8, to += 8, from += 8) {
    const __m256 values = _mm256_loadu_ps(from);
    const __m256 clean = _mm256_blendv_ps(values, _mm256_set1_ps(kNaN<float>),
                                          _mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm256_cvtps_ph(clean, _MM_FROUND_TO_NEAREST_INT));
  }
#endif
  convert<uint16_t, float, narrow_float16>(to, from, count);
}

Convert find_widen(Type type) {
  if (type == Type::kBFloat16) return convert<float, uint16_t, widen_bfloat16>;
  return type == Type::kFloat16 ? widen_halves : nullptr;
}

Convert find_narrow(Type type) {
  if (type == Type::kBFloat16) return convert<uint16_t, float, narrow_bfloat16>;
  return type == Type::kFloat16 ? narrow_halves : nullptr;
}

#if defined(__x86_64__)
template <bool kStreams>
void copy_line(char* to, const char* from) {
#if defined(__AVX2__)
  for (int i = 0; i < 64; i += 32) {
    const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + i));
    auto* const into = reinterpret_cast<__m256i*>(to + i);
    kStreams ? _mm256_stream_si256(into, bytes) : _mm256_store_si256(into, bytes);
  }
#else
  for (int i = 0; i < 64; i += 16) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
    auto* const into = reinterpret_cast<__m128i*>(to + i);
    kStreams ? _mm_stream_si128(into, bytes) : _mm_store_si128(into, bytes);
  }
#endif
}
#endif

template <bool kStreams>
void copy(void* out, const void* in, size_t size) {
  auto* to = static_cast<char*>(out);
  auto* from = static_cast<const char*>(in);
#if defined(__x86_64__)
  constexpr size_t kLine = 64;
  if (const size_t head = -reinterpret_cast<std::uintptr_t>(to) % kLine; size >= head + kLine) {
    __builtin_memcpy(to, from, head);
    for (to += head, from += head, size -= head; size >= kLine; size -= kLine) {
      __builtin_prefetch(from + 16 * kLine);  // which also keeps this from becoming a memcpy
      copy_line<kStreams>(to, from);
      to += kLine, from += kLine;
    }
    if (kStreams) _mm_sfence();  // a release store alone would not wait for these
  }
#endif
  __builtin_memcpy(to, from, size);
}

}  // namespace

const Loops COTERIE_LOOPS = {find_combine, find_divide, find_widen,
                             find_narrow,  copy<false>, copy<true>};

}  // namespace coterie
