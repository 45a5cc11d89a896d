// The types of elements, by names that mean the same in every process and array library.
#pragma once

#include <optional>
#include <string>

#include "kernels/reduction.hpp"

namespace coterie {

// There is one for each name, and it lives for ever, so they compare by address.
struct DType {
  static constexpr std::size_t kNumeric = static_cast<std::size_t>(Type::kComplex128) + 1;

  static const DType& of(Type type) { return numeric[static_cast<int>(type)]; }
  static const DType& named(std::string_view name, std::size_t itemsize);
  // Null unless this process has named it.
  static const DType* find(std::string_view name);

  bool is(Type type) const { return this == &of(type); }
  // Whether the kernels can compute with it. Its number is then its Type.
  bool is_numeric() const { return number < kNumeric; }
  Type type() const { return static_cast<Type>(number); }

  std::string name;
  std::size_t itemsize;
  std::uint64_t hash;
  std::size_t number;  // from 0, in this process

 private:
  static const DType numeric[kNumeric];
};

}  // namespace coterie
