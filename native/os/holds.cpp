#include "os/holds.hpp"

#include <array>
#include <mutex>
#include <stdexcept>

#include "os/pages.hpp"

namespace coterie::os {
namespace {

// The deleters that have been seen. A process has one for each allocator, and few of those.
constexpr std::size_t kMostKinds = 32;
std::array<Deleter, kMostKinds> originals;
std::size_t kind_count = 0;

std::mutex mutex;
std::array<Hold*, 1024> buckets;

Hold*& bucket_of(const void* context) {
  return buckets[reinterpret_cast<std::uintptr_t>(context) * 0x9e3779b97f4a7c15 >> 54];
}

void free_unless_held(std::size_t kind, void* context) {
  bool is_held = false;
  {
    std::lock_guard lock(mutex);
    for (Hold* hold = bucket_of(context); hold; hold = hold->next) {
      if (hold->context == context && !hold->is_freed) is_held = hold->is_freed = true;
    }
  }
  if (!is_held) originals[kind](context);
}

// Each deleter has its own replacement, which does the same for memory that is not held. So it does
// no harm if an owner takes one elsewhere, or reads it while the original is being put back.
constexpr auto replacements = []<std::size_t... kind>(std::index_sequence<kind...>) {
  return std::array<Deleter, kMostKinds>{[](void* context) { free_unless_held(kind, context); }...};
}(std::make_index_sequence<kMostKinds>());

std::size_t kind_of(Deleter deleter) {
  for (std::size_t kind = 0; kind < kind_count; ++kind) {
    if (deleter == originals[kind] || deleter == replacements[kind]) return kind;
  }
  if (kind_count == kMostKinds) throw std::runtime_error("tensors have too many allocators");
  originals[kind_count] = deleter;
  return kind_count++;
}

}  // namespace

void Hold::take(void* its_owner, void* its_context, Deleter deleter, SwapDeleter its_swap) {
  [[maybe_unused]] static const bool survives_forks =
      (on_fork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); }), true);
  if (!its_context) return;
  std::lock_guard lock(mutex);
  kind = kind_of(deleter);
  owner = its_owner, context = its_context, swap = its_swap;
  link = &bucket_of(context);
  if ((next = std::exchange(*link, this))) next->link = &next;
  swap(owner, context, originals[kind], replacements[kind]);
}

void Hold::release() {
  if (!context) return;
  std::unique_lock lock(mutex);
  void* const held = std::exchange(context, nullptr);
  if ((*link = next)) next->link = link;
  for (const Hold* other = bucket_of(held); other; other = other->next) {
    if (other->context == held && other->is_freed == is_freed) return;
  }
  if (!is_freed) return swap(owner, held, replacements[kind], originals[kind]);
  lock.unlock();
  originals[kind](held);
}

}  // namespace coterie::os
