// The passes over gradients that NumPy would need several of, or could not make on bfloat16.
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <stdexcept>

#include "kernels/reduction.hpp"
#include "python/arrays.hpp"
#include "python/submodules.hpp"

namespace coterie {
namespace {

constexpr std::size_t kBlock = 2048;  // 16-bit floats are widened this many at a time.
constexpr std::size_t kLongestWithGil = 1 << 16;

// A compiler may not reorder a sum of floats, so the loops spell out their vectors: four to a cache
// line, each with a running sum of its own. Every supported processor has them in this size.
constexpr std::size_t kVectors = 4;
template <class T>
struct Line {
  typedef T Vector __attribute__((vector_size(16), aligned(sizeof(T)), may_alias));
  static constexpr std::size_t kChannels = 16 / sizeof(T), kLength = kVectors * kChannels;
};

struct Multiply {
  static constexpr bool kWrites = true;
  double factor;
  bool finite = true;

  template <class T>
  void operator()(T* x, std::size_t count) {
    using Vector = typename Line<T>::Vector;
    const T by = static_cast<T>(factor);
    Vector zeros[kVectors] = {};  // Zero times an infinity is NaN, and a sum keeps a NaN.
    for (; count >= Line<T>::kLength; count -= Line<T>::kLength, x += Line<T>::kLength) {
      __builtin_prefetch(x + 32 * Line<T>::kLength);
#pragma GCC unroll 4
      for (std::size_t i = 0; i < kVectors; ++i) {
        Vector& values = reinterpret_cast<Vector*>(x)[i];
        zeros[i] += values * T{0};
        values *= by;
      }
    }
    T zero = 0;
    for (std::size_t i = 0; i < Line<T>::kLength; ++i) zero += zeros[i % kVectors][i / kVectors];
    for (std::size_t i = 0; i < count; ++i) {
      zero += x[i] * 0;
      x[i] *= by;
    }
    finite &= zero == 0;
  }
};

struct SumSquares {
  static constexpr bool kWrites = false;
  double total = 0;

  template <class T>
  void operator()(const T* x, std::size_t count) {
    using Pair = Line<double>::Vector;
    constexpr std::size_t kPairs = 2 * kVectors;
    Pair sums[kPairs] = {};
    for (; count >= 2 * kPairs; count -= 2 * kPairs, x += 2 * kPairs) {
      __builtin_prefetch(x + 64 * kPairs);
#pragma GCC unroll 8
      for (std::size_t i = 0; i < kPairs; ++i) {
        const Pair values = {x[2 * i], x[2 * i + 1]};
        sums[i] += values * values;
      }
    }
    for (std::size_t i = 0; i < kPairs; ++i) total += sums[i][0] + sums[i][1];
    for (std::size_t i = 0; i < count; ++i) total += double{x[i]} * x[i];
  }
};

template <class Pass>
void run_widened(Pass& pass, Type type, std::uint16_t* x, std::size_t count) {
  const Loops& loops = *instruction_sets()[0].loops;
  const Convert widen = loops.widen(type), narrow = loops.narrow(type);
  alignas(64) float wide[kBlock];
  for (std::size_t done = 0; done < count; done += kBlock) {
    const std::size_t length = std::min(kBlock, count - done);
    widen(wide, x + done, length);
    pass(wide, length);
    if (Pass::kWrites) narrow(x + done, wide, length);
  }
}

template <class Pass>
Pass run(Pass pass, nb::handle array, std::string_view dtype) {
  const std::span bytes = bytes_of(array, Pass::kWrites);
  void* const data = bytes.data();
  const std::size_t size = bytes.size();
  Gil gil;
  if (size > kLongestWithGil) gil.drop();
  if (dtype == "float32" || dtype == "complex64") {
    pass(static_cast<float*>(data), size / sizeof(float));
  } else if (dtype == "float64" || dtype == "complex128") {
    pass(static_cast<double*>(data), size / sizeof(double));
  } else if (dtype == "float16" || dtype == "bfloat16") {
    const Type type = dtype == "float16" ? Type::kFloat16 : Type::kBFloat16;
    run_widened(pass, type, static_cast<std::uint16_t*>(data), size / sizeof(std::uint16_t));
  } else {
    throw std::invalid_argument("not a floating-point dtype");
  }
  return pass;
}

const Submodule train("train", [](nb::module_& module) {
  module.def("multiply", [](nb::handle array, std::string_view dtype, double factor) {
    return run(Multiply{factor}, array, dtype).finite;
  });
  module.def("sum_squares", [](nb::handle array, std::string_view dtype) {
    return run(SumSquares{}, array, dtype).total;
  });
});

}  // namespace
}  // namespace coterie
