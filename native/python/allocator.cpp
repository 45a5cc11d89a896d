#define NPY_TARGET_VERSION NPY_1_22_API_VERSION
#include "python/allocator.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <unordered_map>

#include "python/submodules.hpp"
#include "transport/arena.hpp"

namespace coterie {
namespace {

// A smaller array would gain less in a collective than its pages cost to map.
constexpr std::size_t kLeastShared = 32 << 10;
constexpr std::size_t kMostSpares = 16, kMostSpareBytes = 256 << 20;

// Serves blocks from `least` bytes up, and leaves the others to malloc.
class Pool {
 public:
  Pool(const char* name, std::size_t least, bool shared) : least_(least), shared_(shared) {
    std::strcpy(handler_.name, name);
    handler_.version = 1;
    handler_.allocator = {
        this, [](void* self, std::size_t size) { return of(self).allocate(size, false); },
        [](void* self, std::size_t count, std::size_t each) {
          std::size_t size;
          return __builtin_mul_overflow(count, each, &size) ? nullptr
                                                            : of(self).allocate(size, true);
        },
        [](void* self, void* data, std::size_t size) { return of(self).resize(data, size); },
        [](void* self, void* data, std::size_t) { of(self).free(data); }};
    capsule_ = checked(PyCapsule_New(&handler_, "mem_handler", nullptr));
  }

  const nb::object& capsule() const { return capsule_; }

 private:
  struct Block {
    std::byte* data;
    std::size_t size;
  };

  static Pool& of(void* self) { return *static_cast<Pool*>(self); }

  void* allocate(std::size_t size, bool zeroed) noexcept {
    if (size < least_) return zeroed ? std::calloc(size + !size, 1) : std::malloc(size + !size);
    try {
      std::lock_guard lock(mutex_);
      const auto spare = std::ranges::find_if(
          spares_, [&](const Block& each) { return each.size == size && is_usable(each); });
      Block block{nullptr, size};
      if (spare != spares_.end()) {
        block = *spare;
        spares_.erase(spare);
        spare_bytes_ -= size;
        if (shared_) Arena::get().set_spare(block.data, false);
      } else {
        block.data = shared_ ? Arena::get().allocate(size) : os::allocate(size).release();
        zeroed &= !shared_;
      }
      if (zeroed) std::memset(block.data, 0, size);
      return live_.emplace(block.data, block).first->first;
    } catch (const std::exception&) {
      return nullptr;
    }
  }

  // A small array that grows stays with malloc, which alone knows how long it was.
  void* resize(void* data, std::size_t size) noexcept {
    std::unique_lock lock(mutex_);
    const auto entry = live_.find(data);
    if (entry == live_.end()) return std::realloc(data, size + !size);
    const std::size_t kept = std::min(size, entry->second.size);
    lock.unlock();
    void* const moved = allocate(size, false);
    if (moved) std::memcpy(moved, data, kept), free(data);
    return moved;
  }

  void free(void* data) noexcept {
    std::lock_guard lock(mutex_);
    const auto entry = live_.extract(data);
    if (!entry) return std::free(data);
    if (entry.mapped().size > most_spare_bytes_ || !is_usable(entry.mapped())) {
      return release(entry.mapped());
    }
    if (shared_) Arena::get().set_spare(entry.mapped().data, true);
    spares_.push_front(entry.mapped());
    spare_bytes_ += entry.mapped().size;
    for (; spares_.size() > kMostSpares || spare_bytes_ > most_spare_bytes_; spares_.pop_back()) {
      spare_bytes_ -= spares_.back().size;
      release(spares_.back());
    }
  }

  // Peers can't reach a block that came with a fork, nor one that a failed call retired.
  bool is_usable(const Block& block) const {
    return !shared_ || Arena::get().locate(block.data, 1);
  }
  void release(const Block& block) const {
    shared_ ? Arena::get().free(block.data) : os::Free()(block.data);
  }

  const std::size_t least_;
  const bool shared_;
  const std::size_t most_spare_bytes_ = std::min(kMostSpareBytes, os::memory_size() / 64);
  PyDataMem_Handler handler_{};
  nb::object capsule_;
  std::mutex mutex_;  // NumPy resizes without the GIL when it reads text
  std::unordered_map<void*, Block> live_;
  std::deque<Block> spares_;  // the latest first
  std::size_t spare_bytes_ = 0;
};

// Never destroyed, since arrays may outlive the module.
Pool *shared_pool, *result_pool;

const Submodule submodule("allocator", [](nb::module_& module) {
  shared_pool = new Pool("coterie_shared", kLeastShared, true);
  result_pool = new Pool("coterie_results", kLeastRecycledResult, false);
  module.attr("SHARED") = shared_pool->capsule();
  module.def("install",
             [](nb::capsule handler) { return checked(PyDataMem_SetHandler(handler.ptr())); });
});

}  // namespace

RecyclingResults::RecyclingResults() {
  if (checked(PyDataMem_GetHandler()).ptr() != PyDataMem_DefaultHandler) return;
  replaced_ = checked(PyDataMem_SetHandler(result_pool->capsule().ptr()));
}

RecyclingResults::~RecyclingResults() {
  if (!replaced_) return;
  nb::error_scope pending;
  Py_XDECREF(PyDataMem_SetHandler(replaced_.ptr()));
}

}  // namespace coterie
