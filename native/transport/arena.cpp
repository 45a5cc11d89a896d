#include "transport/arena.hpp"

#include <algorithm>
#include <bit>

namespace coterie {

Arena& Arena::get() {
  // Arenas are never destroyed, since arrays may outlive everything else. The first use in a
  // process is from Python, under the GIL.
  static Arena* current = nullptr;
  if (!current || current->born_ != os::fork_count) current = new Arena;
  return *current;
}

std::byte* Arena::allocate(std::size_t size) {
  // Reserving more than there is would wake the out-of-memory killer rather than fail.
  if (size > os::memory_size()) throw std::bad_alloc();
  size = round_up(std::max<std::size_t>(size, 1), os::page_size());
  std::unique_lock lock(mutex_);
  const std::uint64_t offset = take(size);
  lock.unlock();
  try {
    os::reserve(*segment_, offset, size);
    os::Mapping mapping(*segment_, offset, size);
    mapping.populate();
    std::byte* const data = mapping.data();
    lock.lock();
    blocks_.emplace(data, Block{std::move(mapping), offset});
    return data;
  } catch (const std::exception&) {
    if (!lock) lock.lock();
    give_back(offset, size);
    throw;
  }
}

void Arena::free(std::byte* data) {
  std::lock_guard lock(mutex_);
  const auto entry = blocks_.extract(data);
  if (!entry) return;  // it was inherited, and the parent still uses it
  const Block& block = entry.mapped();
  if (block.retired) {
    os::discard(*segment_, block.offset, block.mapping.size());  // but never handed out again
  } else {
    give_back(block.offset, block.mapping.size());
  }
}

std::optional<std::uint64_t> Arena::locate(const std::byte* data, std::size_t size) {
  std::lock_guard lock(mutex_);
  const Block* block = find(data, size);
  if (!block || block->retired) return std::nullopt;
  return block->offset + (data - block->mapping.data());
}

void Arena::retire(const std::byte* data, std::size_t size) {
  std::lock_guard lock(mutex_);
  if (Block* block = find(data, size)) {
    block->retired = true;
    const auto page = [](const std::byte* at) {
      return reinterpret_cast<std::uintptr_t>(at) / os::page_size();
    };
    for (const auto& [holder, lease] : leases_) {
      const auto& [range, cut_off] = lease;
      if (page(&range.front()) <= page(data + size - 1) && page(data) <= page(&range.back())) {
        cut_off();
      }
    }
    block->mapping.make_private(data - block->mapping.data(), size);
  }
}

std::optional<std::uint64_t> Arena::lease(const std::byte* data, std::size_t size,
                                          const void* holder, std::function<void()> cut_off) {
  std::lock_guard lock(mutex_);
  const Block* block = find(data, size);
  if (!block || size == 0) return std::nullopt;
  leases_[holder] = {{data, size}, std::move(cut_off)};
  if (block->retired) return std::nullopt;
  return block->offset + (data - block->mapping.data());
}

void Arena::end_lease(const void* holder) {
  std::lock_guard lock(mutex_);
  leases_.erase(holder);
}

Arena::Block* Arena::find(const std::byte* data, std::size_t size) {
  const auto after = blocks_.upper_bound(data);
  if (after == blocks_.begin()) return nullptr;
  Block& block = std::prev(after)->second;
  return data + size <= block.mapping.data() + block.mapping.size() ? &block : nullptr;
}

std::uint64_t Arena::take(std::size_t size) {
  const auto hole = std::ranges::find_if(holes_, [&](auto& each) { return each.second >= size; });
  if (hole == holes_.end()) return std::exchange(end_, end_ + size);
  const auto [offset, length] = *hole;
  holes_.erase(hole);
  if (length > size) holes_[offset + size] = length - size;
  return offset;
}

void Arena::give_back(std::uint64_t offset, std::size_t size) {
  os::discard(*segment_, offset, size);
  if (const auto next = holes_.extract(offset + size)) size += next.mapped();
  if (auto after = holes_.lower_bound(offset); after != holes_.begin()) {
    const auto [start, length] = *std::prev(after);
    if (start + length == offset) {
      holes_.erase(start);
      offset = start;
      size += length;
    }
  }
  if (offset + size == end_) {
    end_ = offset;
  } else {
    holes_[offset] = size;
  }
}

const os::Mapping& ArenaView::grow(std::size_t size) {
  constexpr std::size_t kLeast = 64 << 20;
  std::lock_guard lock(mutex_);
  if (mappings_.empty() || mappings_.back()->size() < size) {
    const std::size_t length = std::bit_ceil(std::max(size, kLeast));
    mappings_.push_back(std::make_unique<os::Mapping>(segment_, 0, length));
    latest_.store(mappings_.back().get(), std::memory_order_release);
  }
  return *mappings_.back();
}

}  // namespace coterie
