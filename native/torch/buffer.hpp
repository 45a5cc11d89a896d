#pragma once

#include <ATen/core/Tensor.h>

#include "torch/interpreter.hpp"

namespace coterie::backend {

// The memory that a contiguous CPU tensor has now. It stays valid whatever is done to the tensor or
// its storage meanwhile.
class Buffer {
 public:
  Buffer(const at::Tensor& tensor, bool is_written);
  Buffer(const Buffer&) = delete;
  ~Buffer() {
    if (hold_) core->release(hold_);
  }

  // Good for as long as this is.
  coterie_array array() const { return {data_, dtype_, 1, &length_, nullptr}; }
  // If the storage has got other memory, what was written goes there too.
  void follow() const;

 private:
  const c10::Storage storage_;
  const coterie_dtype* const dtype_;
  const std::int64_t length_;
  const std::size_t offset_, size_;
  const bool is_written_;
  char* data_ = nullptr;
  coterie_hold* hold_ = nullptr;
};

// A tensor in memory that the ranks of this host reach with no copy, as one of `Group.empty`.
at::Tensor shared_tensor(std::int64_t length, const at::TensorOptions& options);

}  // namespace coterie::backend
