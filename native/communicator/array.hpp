// An array as a caller has it, and how it is described to a rank that knows nothing of it.
#pragma once

#include "engine/task.hpp"
#include "kernels/dtype.hpp"

namespace coterie {

using Dims = SmallVector<std::int64_t, 4>;

struct Array {
  Array() {}

  explicit operator bool() const { return dtype; }
  int ndim() const { return shape.size(); }
  bool is_dense() const { return strides.empty(); }
  // The bytes at each index of `axis`.
  std::size_t row_size(int axis = 0) const;
  // Views. For these, a scalar is a vector of one.
  Array axis_first(int axis) const;
  Array part(int axis, std::int64_t start, std::int64_t length) const;
  bool is_like(const Array& other) const { return dtype == other.dtype && shape == other.shape; }
  std::string in_words(int any_axis = -1) const {
    return coterie::in_words(dtype->name, shape, any_axis);
  }

  // Sets `size`, and drops strides that are those of C's order, if `data` is aligned.
  void settle();
  // Between its elements and the same in C's order.
  void pack(std::byte* into) const;
  void unpack(const std::byte* from) const;

  std::byte* data = nullptr;
  const DType* dtype = nullptr;  // null if there is no array
  std::size_t size = 0;          // of all elements, in bytes
  Dims shape;
  Dims strides;             // in bytes; empty if it is contiguous and aligned
  std::uint8_t origin = 0;  // what its caller took it from, for a receiver to make the same of it
};

// A range of memory, and the number of the array that it belongs to.
struct Region {
  std::uintptr_t start;
  std::size_t size, owner;
};
using Regions = SmallVector<Region, 8>;
inline Region region_of(const Array& array, std::size_t owner) {
  return {reinterpret_cast<std::uintptr_t>(array.data), array.size, owner};
}
// Whether any that have different owners overlap. It sorts them.
bool are_tangled(std::span<Region> regions);

// A descriptor is a byte for the origin, a mark, and for an array its dtype and shape: the dtype's
// number or kNamed, the count of axes, and each length. A named dtype then has its itemsize and
// its name. Numbers take seven bits to a byte, so one of a few axes fits beside a small payload.
namespace descriptor {

constexpr char kDense = 'A', kSparse = 'S', kObject = 'O';
// In the origin of an array that is still on its GPU, whose data only says how to get it.
constexpr char kOffer = 0x40;

void append(Descriptors& into, std::uint8_t origin, char mark, const DType& dtype,
            std::span<const std::int64_t> shape);
inline void append(Descriptors& into, const Array& array) {
  append(into, array.origin, kDense, *array.dtype, array.shape);
}
inline void append_object(Descriptors& into) { into.push_back(0), into.push_back(kObject); }

struct Fields {
  // Throws std::invalid_argument for bytes that no rank sends.
  explicit Fields(std::string_view bytes);

  std::uint8_t origin;
  char mark;
  const DType* numeric = nullptr;  // unless it is named
  std::string_view name;
  std::size_t itemsize = 0, size = 0;
  Dims shape;
};

// Whether it describes `array`, whatever their origins.
bool describes(std::string_view bytes, const Array& array);
std::string in_words(std::string_view bytes);

}  // namespace descriptor
}  // namespace coterie
