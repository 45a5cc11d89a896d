#include "kernels/dtype.hpp"

#include <mutex>
#include <unordered_map>

#include "os/hash.hpp"
#include "os/pages.hpp"

namespace coterie {
namespace {

std::size_t count = 0;

DType make(std::string_view name, std::size_t itemsize) {
  return {std::string(name), itemsize, Hash().add_bytes(name).value(), count++};
}

std::mutex mutex;

// Never destroyed, since a service thread may use a dtype while the process exits.
std::unordered_map<std::string_view, const DType*>& by_name() {
  static auto* const all = [] {
    os::on_fork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
    auto* const numeric = new std::unordered_map<std::string_view, const DType*>;
    for (std::size_t i = 0; i < DType::kNumeric; ++i) {
      const DType& each = DType::of(static_cast<Type>(i));
      numeric->emplace(each.name, &each);
    }
    return numeric;
  }();
  return *all;
}

}  // namespace

const DType DType::numeric[] = {
    make("bool", 1),    make("int8", 1),      make("int16", 2),       make("int32", 4),
    make("int64", 8),   make("uint8", 1),     make("uint16", 2),      make("uint32", 4),
    make("uint64", 8),  make("float16", 2),   make("bfloat16", 2),    make("float32", 4),
    make("float64", 8), make("complex64", 8), make("complex128", 16),
};

const DType& DType::named(std::string_view name, std::size_t itemsize) {
  auto& all = by_name();
  std::lock_guard lock(mutex);
  if (const auto found = all.find(name); found != all.end()) return *found->second;
  const DType* const made = new DType(make(name, itemsize));
  return *all.emplace(made->name, made).first->second;
}

const DType* DType::find(std::string_view name) {
  auto& all = by_name();
  std::lock_guard lock(mutex);
  const auto found = all.find(name);
  return found == all.end() ? nullptr : found->second;
}

}  // namespace coterie
