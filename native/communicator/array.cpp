#include "communicator/array.hpp"

#include <cstring>
#include <stdexcept>

namespace coterie {
namespace {

Dims strides_of(const Array& array) {
  if (!array.is_dense()) return array.strides;
  Dims strides;
  strides.resize(array.ndim());
  std::int64_t step = array.dtype->itemsize;
  for (int axis = array.ndim() - 1; axis >= 0; step *= array.shape[axis--]) strides[axis] = step;
  return strides;
}

Array as_vector_at_least(const Array& array) {
  Array view = array;
  view.strides = strides_of(array);
  if (view.shape.empty()) view.shape.push_back(1), view.strides.push_back(0);
  return view;
}

// Copies between an array and its packed elements, in runs that are as long as they can be.
template <bool kPacks>
class StridedCopy {
 public:
  StridedCopy(const Array& array, std::byte* packed)
      : run_(array.dtype->itemsize), packed_(packed) {
    if (array.size == 0) return;
    const Dims strides = strides_of(array);
    int axes = array.ndim();
    for (; axes > 0 && (array.shape[axes - 1] == 1 || strides[axes - 1] == run_); --axes) {
      run_ *= array.shape[axes - 1];
    }
    shape_ = {array.shape.data(), std::size_t(axes)}, strides_ = strides.data();
    axes ? walk(array.data, 0) : runs(array.data, 1, 0, run_);
  }

 private:
  [[gnu::always_inline]] void runs(std::byte* at, std::int64_t count, std::int64_t step,
                                   std::size_t run) {
    std::byte* packed = packed_;
    for (std::int64_t i = 0; i < count; ++i, packed += run) {
      kPacks ? std::memcpy(packed, at + i * step, run) : std::memcpy(at + i * step, packed, run);
    }
    packed_ = packed;
  }

  void walk(std::byte* at, std::size_t axis) {
    const std::int64_t count = shape_[axis], step = strides_[axis];
    if (axis + 1 < shape_.size()) {
      for (std::int64_t i = 0; i < count; ++i) walk(at + i * step, axis + 1);
      return;
    }
    switch (run_) {  // a constant length makes each copy one instruction
      case 1:
        return runs(at, count, step, 1);
      case 2:
        return runs(at, count, step, 2);
      case 4:
        return runs(at, count, step, 4);
      case 8:
        return runs(at, count, step, 8);
      case 16:
        return runs(at, count, step, 16);
      default:
        return runs(at, count, step, run_);
    }
  }

  std::int64_t run_;
  std::byte* packed_;
  std::span<const std::int64_t> shape_;
  const std::int64_t* strides_;
};

}  // namespace

std::size_t Array::row_size(int axis) const {
  std::size_t row = dtype->itemsize;
  for (int other = 0; other < ndim(); ++other) row *= other == axis ? 1 : shape[other];
  return row;
}

Array Array::axis_first(int axis) const {
  Array view = as_vector_at_least(*this);
  for (Dims* dims : {&view.shape, &view.strides}) {
    std::rotate(dims->begin(), dims->begin() + axis, dims->begin() + axis + 1);
  }
  return view.settle(), view;
}

Array Array::part(int axis, std::int64_t start, std::int64_t length) const {
  Array view = as_vector_at_least(*this);
  if (size && length) view.data += start * view.strides[axis];
  view.shape[axis] = length;
  return view.settle(), view;
}

void Array::settle() {
  size = dtype->itemsize;
  bool is_contiguous = true;
  for (int axis = ndim() - 1; axis >= 0; size *= shape[axis--]) {
    is_contiguous &= is_dense() || shape[axis] == 1 || strides[axis] == std::int64_t(size);
  }
  // Only the kernels mind alignment. They take a complex number as two reals.
  const std::size_t alignment = dtype->is_numeric() ? std::min<std::size_t>(dtype->itemsize, 8) : 1;
  if (size == 0 ||
      (is_contiguous && (reinterpret_cast<std::uintptr_t>(data) & (alignment - 1)) == 0)) {
    strides.clear();
  } else if (is_dense()) {
    strides = strides_of(*this);
    if (strides.empty()) strides.push_back(0);  // an unaligned scalar's, which nothing reads
  }
}

void Array::pack(std::byte* into) const { StridedCopy<true>(*this, into); }

void Array::unpack(const std::byte* from) const {
  StridedCopy<false>(*this, const_cast<std::byte*>(from));
}

bool are_tangled(std::span<Region> regions) {
  std::ranges::sort(regions, {}, &Region::start);
  std::uintptr_t end = 0;
  std::size_t owner = 0;
  for (const Region& each : regions) {
    if (each.size && each.start < end && each.owner != owner) return true;
    if (each.start + each.size > end) end = each.start + each.size, owner = each.owner;
  }
  return false;
}

namespace descriptor {
namespace {

constexpr std::uint8_t kNamed = 255;
constexpr std::size_t kMostAxes = 64;

constexpr std::size_t kLongestNumber = 10;

char* write_number(char* at, std::uint64_t number) {
  for (; number >= 128; number >>= 7) *at++ = static_cast<char>(number | 128);
  return *at = static_cast<char>(number), at + 1;
}

[[noreturn]] void refuse() {
  throw std::invalid_argument("what arrived has a description that no rank sends");
}

std::uint8_t take_byte(std::string_view& bytes) {
  if (bytes.empty()) refuse();
  const std::uint8_t first = bytes.front();
  return bytes.remove_prefix(1), first;
}

std::int64_t take_number(std::string_view& bytes) {
  std::uint64_t number = 0;
  for (int shift = 0; shift < 63; shift += 7) {
    const std::uint8_t next = take_byte(bytes);
    number |= std::uint64_t{next & 127u} << shift;
    if (next < 128) return number;
  }
  refuse();
}

}  // namespace

void append(Descriptors& into, std::uint8_t origin, char mark, const DType& dtype,
            std::span<const std::int64_t> shape) {
  const std::size_t start = into.size();
  const bool is_numeric = dtype.is_numeric();
  into.resize(start + 4 + kLongestNumber * shape.size() +
              (is_numeric ? 0 : 2 * kLongestNumber + dtype.name.size()));
  char* at = into.data() + start;
  *at++ = origin, *at++ = mark, *at++ = is_numeric ? dtype.number : kNamed, *at++ = shape.size();
  for (const std::int64_t length : shape) at = write_number(at, length);
  if (!is_numeric) {
    at = write_number(write_number(at, dtype.itemsize), dtype.name.size());
    at = std::ranges::copy(dtype.name, at).out;
  }
  into.resize(at - into.data());
}

Fields::Fields(std::string_view bytes) : origin(take_byte(bytes)), mark(take_byte(bytes)) {
  if (mark == kObject) return;
  const std::uint8_t number = take_byte(bytes), axes = take_byte(bytes);
  if ((mark != kDense && mark != kSparse) || axes > kMostAxes) refuse();
  for (int axis = 0; axis < axes; ++axis) shape.push_back(take_number(bytes));
  if (number < DType::kNumeric) {
    numeric = &DType::of(static_cast<Type>(number));
    name = numeric->name, itemsize = numeric->itemsize;
  } else {
    itemsize = take_number(bytes);
    if (number != kNamed || take_number(bytes) != std::ssize(bytes)) refuse();
    name = bytes;
  }
  size = itemsize;
  for (const std::int64_t length : shape) {
    // That of a sparse table may well overflow, and is of no use.
    if (__builtin_mul_overflow(size, length, &size) && mark == kDense) refuse();
  }
}

bool describes(std::string_view bytes, const Array& array) {
  Descriptors own;
  append(own, array);
  return !bytes.empty() && bytes.substr(1) == std::string_view(own).substr(1);
}

std::string in_words(std::string_view bytes) {
  const Fields fields(bytes);
  if (fields.mark == kObject) return "an object";
  return (fields.mark == kSparse ? "SparseRows of " : "") +
         coterie::in_words(fields.name, fields.shape);
}

}  // namespace descriptor
}  // namespace coterie
