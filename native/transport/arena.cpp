#include "transport/arena.hpp"

#include <algorithm>
#include <bit>

namespace coterie {

namespace {

// Forks come in bursts, as when a data loader starts its workers. A snapshot that is kept from one
// to the next saves the copy, and the children share its pages.
constexpr Nanos kSnapshotLife = kSecond;
constexpr std::size_t kLeastKeptSnapshot = 1 << 20;

// Arenas are never destroyed, since arrays may outlive everything else.
Arena* current = nullptr;

}  // namespace

// The first use in a process is from Python, under the GIL.
Arena& Arena::get() {
  if (current && current->born_ == os::fork_count) [[likely]]
    return *current;
  Arena* const parents = std::exchange(current, new Arena);
  if (parents) {
    current->blocks_ = std::move(parents->blocks_);
  } else {
    // After making a descriptor, so that a fork takes this lock before that of the descriptors.
    os::on_fork(before_fork, after_fork_in_parent, after_fork_in_child);
  }
  return *current;
}

// The parent's pages must stay shared, since peers may be writing to them. So the kernel can't
// copy them on demand, and by the time the child runs they may have changed.
void Arena::before_fork() {
  current->mutex_.lock();
  for (auto& [data, block] : current->blocks_) {
    block.is_copied_by_forks() ? block.snapshot.update(block.pages()) : block.snapshot.clear();
  }
}

void Arena::after_fork_in_parent() {
  Arena& arena = *current;
  std::lock_guard lock(arena.mutex_, std::adopt_lock);
  bool keeps_any = false;
  for (auto& [data, block] : arena.blocks_) {
    const bool keeps = block.is_copied_by_forks() && block.mapping.size() >= kLeastKeptSnapshot;
    if (!keeps) block.snapshot.clear();
    keeps_any |= keeps;
  }
  if (!keeps_any || std::exchange(arena.snapshots_expire_, os::now() + kSnapshotLife)) return;
  try {
    os::start_thread("coterie-fork", [&arena] { arena.expire_snapshots(); }).detach();
  } catch (const std::exception&) {
    for (auto& [data, block] : arena.blocks_) block.snapshot.clear();
    arena.snapshots_expire_ = 0;
  }
}

void Arena::after_fork_in_child() {
  for (auto& [data, block] : current->blocks_) {
    if (block.is_copied_by_forks()) block.snapshot.replace(block.pages());
    block.inherited = true;
  }
  current->mutex_.unlock();
}

void Arena::expire_snapshots() {
  std::unique_lock lock(mutex_);
  for (Nanos left; (left = snapshots_expire_ - os::now()) > 0; lock.lock()) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::nanoseconds(left));
  }
  for (auto& [data, block] : blocks_) block.snapshot.clear();
  snapshots_expire_ = 0;
}

std::byte* Arena::allocate(std::size_t size) {
  // Reserving more than there is would wake the out-of-memory killer rather than fail.
  if (size > os::memory_size()) throw std::bad_alloc();
  size = round_up(std::max<std::size_t>(size, 1), os::page_size());
  std::unique_lock lock(mutex_);
  const std::uint64_t offset = free_.find(size).value();
  free_.take(offset, size);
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
  if (!entry || entry.mapped().inherited) return;
  const Block& block = entry.mapped();
  if (block.retired) {
    os::discard(*segment_, block.offset, block.mapping.size());  // but never handed out again
  } else {
    give_back(block.offset, block.mapping.size());
  }
}

void Arena::set_spare(const std::byte* data, bool spare) {
  std::lock_guard lock(mutex_);
  if (Block* block = find(data, 0)) block->spare = spare;
}

std::optional<std::uint64_t> Arena::locate(const std::byte* data, std::size_t size) {
  std::lock_guard lock(mutex_);
  const Block* block = find(data, size);
  if (!block || block->retired) return std::nullopt;
  return block->offset + (data - block->mapping.data());
}

bool Arena::retire(const std::byte* data, std::size_t size) noexcept {
  std::lock_guard lock(mutex_);
  Block* const block = find(data, size);
  if (!block || size == 0) return true;
  block->retired = true;
  const auto page = [](const std::byte* at) {
    return reinterpret_cast<std::uintptr_t>(at) / os::page_size();
  };
  const std::size_t first = page(data), last = page(data + size - 1);
  try {
    for (const auto& [holder, lease] : leases_) {
      const auto& [range, cut_off] = lease;
      if (page(&range.front()) <= last && first <= page(&range.back())) cut_off();
    }
    const std::size_t base = page(block->mapping.data());
    return make_private(*block, first - base, last + 1 - base);
  } catch (const std::exception&) {
    return false;
  }
}

// Pages that are private already are left alone, since the segment lacks their latest contents.
bool Arena::make_private(Block& block, std::size_t first_page, std::size_t end_page) {
  const std::size_t page = os::page_size();
  block.is_private.resize(block.mapping.size() / page);
  const auto begin = block.is_private.begin(), end = begin + end_page;
  for (auto from = begin + first_page; (from = std::find(from, end, false)) != end;) {
    const auto to = std::find(from, end, true);
    const std::size_t at = (from - begin) * page, size = (to - from) * page;
    if (!os::make_private(block.pages().subspan(at, size), *segment_, block.offset + at)) {
      return false;
    }
    std::fill(from, to, true);
  }
  return true;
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
  if (block.inherited) return nullptr;
  return data + size <= block.mapping.data() + block.mapping.size() ? &block : nullptr;
}

void Arena::give_back(std::uint64_t offset, std::size_t size) {
  os::discard(*segment_, offset, size);
  free_.give_back(offset, size);
}

const os::Mapping& ArenaView::grow(std::size_t size) {
  constexpr std::size_t kLeast = 64 << 20;
  std::lock_guard lock(mutex_);
  if (mappings_.empty() || mappings_.back()->size() < size) {
    const std::size_t length = std::bit_ceil(std::max(size, kLeast));
    mappings_.push_back(std::make_unique<os::Mapping>(first_page_.resized(length)));
    latest_.store(mappings_.back().get(), std::memory_order_release);
  }
  return *mappings_.back();
}

}  // namespace coterie
