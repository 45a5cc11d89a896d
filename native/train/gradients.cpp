// The passes over gradients that NumPy would need several of, or could not make on bfloat16.
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <stdexcept>

#include "kernels/reduction.hpp"
#include "python/interpreter.hpp"
#include "python/submodules.hpp"

namespace coterie {
namespace {

// The loops keep this many running sums, which lets the compiler vectorise them without changing
// the order of any addition.
constexpr std::size_t kLanes = 16;
constexpr std::size_t kBlock = 2048;  // 16-bit floats are widened this many at a time.
constexpr npy_intp kLongestWithGil = 1 << 16;

template <class T, class F>
void in_lanes(T* x, std::size_t count, F visit) {
  for (; count >= kLanes; count -= kLanes, x += kLanes) {
    __builtin_prefetch(x + 32 * kLanes);
#pragma GCC unroll 16
    for (std::size_t lane = 0; lane < kLanes; ++lane) visit(x[lane], lane);
  }
  for (std::size_t lane = 0; lane < count; ++lane) visit(x[lane], lane);
}

struct Multiply {
  static constexpr bool kWrites = true;
  double factor;
  bool finite = true;

  template <class T>
  void operator()(T* x, std::size_t count) {
    const T by = static_cast<T>(factor);
    T zeros[kLanes] = {};  // Zero times an infinity is NaN, and a sum keeps a NaN.
    in_lanes(x, count, [&](T& value, std::size_t lane) {
      zeros[lane] += value * 0;
      value *= by;
    });
    for (const T zero : zeros) finite &= zero == 0;
  }
};

struct SumSquares {
  static constexpr bool kWrites = false;
  double total = 0;

  template <class T>
  void operator()(const T* x, std::size_t count) {
    double sums[kLanes] = {};
    in_lanes(x, count, [&](double value, std::size_t lane) { sums[lane] += value * value; });
    for (const double sum : sums) total += sum;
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
  constexpr int kFlags = Pass::kWrites ? NPY_ARRAY_CARRAY : NPY_ARRAY_CARRAY_RO;
  if (!PyArray_Check(array.ptr()) || !PyArray_CHKFLAGS(as_array(array), kFlags)) {
    throw std::invalid_argument("a contiguous, aligned array is needed");
  }
  void* const data = PyArray_DATA(as_array(array));
  const npy_intp size = PyArray_NBYTES(as_array(array));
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
