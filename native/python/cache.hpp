// Remembers which recipe Python prepared for which arguments.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "python/request.hpp"

namespace coterie {

// Everything about a call's arguments that preparing it may depend on: the dtype and shape of plain
// arrays and tensors, the values of integers, and the identity of other immutable things.
class Fingerprint {
 public:
  void add(std::uintptr_t word) {
    if (size_ < kMost) words_[size_] = word;
    ++size_;
    hash_ = std::rotl(hash_, 9) + word;
  }
  void add(const void* identity) { add(reinterpret_cast<std::uintptr_t>(identity)); }

  // For an `out` that is the input.
  void add_same() { add(kSame); }
  void add_tensor(const PyObject* dtype, std::span<const npy_intp> shape) {
    add(shape.size() << 8 | kTensor), add(dtype);
    for (const npy_intp length : shape) add(length);
  }
  // Both return false for an argument that only Python can judge.
  [[gnu::always_inline]] bool add_array(PyArrayObject* array, int flags) {
    const int type = PyArray_TYPE(array);
    const bool numeric =
        type <= NPY_CLONGDOUBLE || type == NPY_HALF || (type >= NPY_USERDEF && type < NPY_VSTRING);
    if (!numeric || !PyArray_CHKFLAGS(array, flags) || !PyArray_ISNOTSWAPPED(array)) return false;
    add(std::uintptr_t(type) << 16 | PyArray_NDIM(array) << 8 | kArray);
    for (int axis = 0; axis < PyArray_NDIM(array); ++axis) add(PyArray_DIM(array, axis));
    return true;
  }
  bool add_value(PyObject* value, bool nested = false) {
    if (value == Py_None || PyBool_Check(value)) return add(value), !nested;
    // The cache keeps its strings alive, so it takes names and not data.
    if (PyUnicode_Check(value)) {
      return add(value), !nested && PyUnicode_GET_LENGTH(value) <= kLongestName;
    }
    if (PyLong_CheckExact(value)) {
      int overflow;
      add(kInteger), add(PyLong_AsLongAndOverflow(value, &overflow));
      return !overflow;
    }
    if (nested || !(PyList_CheckExact(value) || PyTuple_CheckExact(value))) return false;
    const std::span items(PySequence_Fast_ITEMS(value), PySequence_Fast_GET_SIZE(value));
    add(items.size() << 8 | kSequence);
    return std::ranges::all_of(items, [&](PyObject* item) { return add_value(item, true); });
  }

  bool is_whole() const { return size_ <= kMost; }
  std::span<const std::uintptr_t> words() const { return {words_, size_}; }
  std::size_t bucket() const { return hash_ * 0x9e3779b97f4a7c15 >> 56; }

 private:
  // Odd, so that none is the address of an object.
  static constexpr std::uintptr_t kArray = 1, kInteger = 3, kSequence = 5, kTensor = 7, kSame = 9;
  static constexpr std::size_t kMost = 160;
  static constexpr Py_ssize_t kLongestName = 32;

  std::uintptr_t words_[kMost];
  std::size_t size_ = 0;
  std::uint64_t hash_ = 0;
};

class RecipeCache {
 public:
  struct Entry {
    std::vector<std::uintptr_t> words;
    nb::object recipe;
    const PythonRecipe* native;
    bool takes_in, takes_out;
    nb::list strings;  // kept alive, so that no other object gets their addresses
    // For a call with tensors: the dtypes of the arrays that stand in for them, and its `finish`.
    nb::object in_dtype, out_dtype, finish;
  };

  const Entry* find(const Fingerprint& key) const {
    const auto words = key.words();
    for (const Entry& entry : buckets_[key.bucket()]) {
      if (entry.words.size() != words.size()) continue;
      std::uintptr_t difference = 0;
      for (std::size_t i = 0; i < words.size(); ++i) difference |= entry.words[i] ^ words[i];
      if (!difference) return &entry;
    }
    return nullptr;
  }

  void add(const Fingerprint& key, Entry entry) {
    entry.words.assign(key.words().begin(), key.words().end());
    std::vector<Entry>& bucket = buckets_[key.bucket()];
    if (bucket.size() == kWays) bucket.erase(bucket.begin());
    bucket.push_back(std::move(entry));
  }

  void clear() { buckets_ = {}; }

 private:
  static constexpr std::size_t kWays = 8;
  std::array<std::vector<Entry>, 256> buckets_;
};

}  // namespace coterie
