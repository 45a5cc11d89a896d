#include "torch/buffer.hpp"

#include <ATen/MapAllocator.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <libshm.h>

namespace coterie::backend {
namespace {

// Below this many bytes, a collective gains little from shared memory.
constexpr std::size_t kLeastShared = 256 << 10;

const coterie_dtype* dtype_of(at::ScalarType type) {
  static std::atomic<const coterie_dtype*> known[c10::NumScalarTypes];
  std::atomic<const coterie_dtype*>& dtype = known[static_cast<int>(type)];
  if (!dtype) {
    const std::string name(c10::getDtypeNames(type).first);
    dtype = core->dtype_named(name.c_str(), c10::elementSize(type));
  }
  return dtype;
}

// torch knows a shared storage by its deleter, and neither shares it again nor resizes it.
bool is_shared(const at::DataPtr& memory) {
  return at::MapAllocator::fromDataPtr(memory) || THManagedMapAllocator::fromDataPtr(memory);
}

void swap_deleter(void* owner, void* context, coterie_deleter expected, coterie_deleter desired) {
  at::DataPtr& memory = static_cast<c10::StorageImpl*>(owner)->_mutable_data_ptr_no_checks();
  if (memory.get_context() == context) (void)memory.compare_exchange_deleter(expected, desired);
}

}  // namespace

Buffer::Buffer(const at::Tensor& tensor, bool is_written)
    : storage_(tensor.storage()),
      dtype_(dtype_of(tensor.scalar_type())),
      length_(tensor.numel()),
      offset_(tensor.storage_offset() * tensor.itemsize()),
      size_(tensor.nbytes()),
      is_written_(is_written) {
  if (size_ == 0) return;
  const at::DataPtr& memory = storage_.mutable_data_ptr();  // no longer copy-on-write, if it was
  data_ = static_cast<char*>(memory.get()) + offset_;
  if (is_shared(memory)) return;
  hold_ = core->hold(storage_.unsafeGetStorageImpl(), memory.get_context(), memory.get_deleter(),
                     swap_deleter);
  if (!hold_) throw std::bad_alloc();
}

void Buffer::follow() const {
  if (!is_written_ || size_ == 0 || offset_ + size_ > storage_.nbytes()) return;
  char* const now = static_cast<char*>(storage_.mutable_data()) + offset_;
  if (now != data_) std::memcpy(now, data_, size_);
}

at::Tensor shared_tensor(std::int64_t length, const at::TensorOptions& options) {
  const std::size_t size = length * options.dtype().itemsize();
  const bool gains = options.device().is_cpu() && size >= kLeastShared;
  void* const data = gains ? core->allocate_shared(size) : nullptr;
  if (!data) return at::empty({length}, options);
  // It can be resized, as PowerSGD does with a bucket, and is then ordinary memory.
  const c10::Storage storage(c10::Storage::use_byte_size_t(), size,
                             at::DataPtr(data, data, core->free_shared, at::kCPU),
                             c10::GetCPUAllocator(), true);
  return at::empty({0}, options).set_(storage, 0, {length}, {1});
}

}  // namespace coterie::backend
