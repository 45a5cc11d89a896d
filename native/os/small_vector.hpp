// A vector of plain values that needs no allocation while it has at most N.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>

namespace coterie {

template <class T, std::size_t N>
class SmallVector {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  SmallVector() {}
  SmallVector(const SmallVector& other) { append(other); }
  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) assign(other);
    return *this;
  }
  ~SmallVector() {
    if (data_ != inline_) [[unlikely]]
      delete[] data_;
  }

  T* data() { return data_; }
  const T* data() const { return data_; }
  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  T& operator[](std::size_t i) { return data_[i]; }
  const T& operator[](std::size_t i) const { return data_[i]; }
  bool operator==(const SmallVector& other) const {
    std::size_t i = 0;
    while (i < size_ && i < other.size_ && data_[i] == other.data_[i]) ++i;
    return i == size_ && i == other.size_;
  }

  void clear() { size_ = 0; }
  // New elements are not initialised.
  void resize(std::size_t size) {
    if (size > capacity_) [[unlikely]]
      grow(size);
    size_ = size;
  }
  void push_back(T value) {
    resize(size_ + 1);
    data_[size_ - 1] = value;
  }
  void append(std::span<const T> values) {
    resize(size_ + values.size());
    T* into = end() - values.size();
    if (values.size() == 1) {  // the commonest, spared a call of memmove
      *into = values[0];
    } else {
      std::ranges::copy(values, into);
    }
  }
  void assign(std::span<const T> values) { clear(), append(values); }

 private:
  [[gnu::noinline]] void grow(std::size_t least) {
    const std::size_t capacity = std::max<std::size_t>(least, 2 * capacity_);
    T* const larger = new T[capacity];
    std::copy(begin(), end(), larger);
    if (data_ != inline_) delete[] data_;
    data_ = larger, capacity_ = capacity;
  }

  T* data_ = inline_;
  std::uint32_t size_ = 0, capacity_ = N;
  T inline_[N];
};

}  // namespace coterie
