// Shared arrays. They all come from one segment for each process, which peers map once.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "os/free_list.hpp"
#include "os/pages.hpp"

namespace coterie {

class Arena {
 public:
  // This process's. A forked child gets one of its own, and a private copy of each array.
  static Arena& get();

  const os::SharedFd& segment() const { return segment_; }

  // Zeroed, and aligned to a page.
  std::byte* allocate(std::size_t size);
  void free(std::byte* data);
  // A spare block is kept for reuse. No array lies in it, so a fork need not copy it.
  void set_spare(const std::byte* data, bool spare);

  // Where peers find a range of this process's memory, if they can.
  std::optional<std::uint64_t> locate(const std::byte* data, std::size_t size);
  // Cuts peers off from a range that they were allowed to write: a frozen one might wake and do so
  // at any time. The array keeps its contents and address, but is private from here on.
  // Returns false if the kernel refused. The block is never used for another array either way.
  bool retire(const std::byte* data, std::size_t size) noexcept;
  // Like `locate`, for those that go on using the pages. Until `end_lease`, `cut_off` runs, under
  // the arena's lock, before any of them are swapped.
  std::optional<std::uint64_t> lease(const std::byte* data, std::size_t size, const void* holder,
                                     std::function<void()> cut_off);
  void end_lease(const void* holder);

 private:
  struct Block {
    os::Mapping mapping;
    std::uint64_t offset;
    bool retired = false, spare = false, inherited = false;
    std::vector<bool> is_private{};  // by page, once it is retired
    os::Snapshot snapshot{};

    std::span<std::byte> pages() const { return {mapping.data(), mapping.size()}; }
    bool is_copied_by_forks() const { return !spare && !inherited; }
  };

  struct Lease {
    std::span<const std::byte> range;
    std::function<void()> cut_off;
  };

  static void before_fork();
  static void after_fork_in_parent();
  static void after_fork_in_child();
  void expire_snapshots();
  bool make_private(Block& block, std::size_t first_page, std::size_t end_page);
  Block* find(const std::byte* data, std::size_t size);
  void give_back(std::uint64_t offset, std::size_t size);

  const unsigned born_ = os::fork_count;
  const os::SharedFd segment_ = os::make_segment(0);
  std::mutex mutex_;
  std::map<const std::byte*, Block> blocks_;
  FreeList free_{std::uint64_t{1} << 62};
  std::map<const void*, Lease> leases_;
  Nanos snapshots_expire_ = 0;  // or 0 if none are kept
};

// A peer's arena, mapped as far as it has been needed. Any thread may use it.
class ArenaView {
 public:
  explicit ArenaView(const os::Fd& segment) : first_page_(segment, 0, os::page_size()) {}

  std::byte* at(std::uint64_t offset, std::size_t size) {
    const os::Mapping* mapping = latest_.load(std::memory_order_acquire);
    if (!mapping || offset + size > mapping->size()) mapping = &grow(offset + size);
    return mapping->data() + offset;
  }

 private:
  const os::Mapping& grow(std::size_t size);

  const os::Mapping first_page_;  // stands in for the descriptor
  std::atomic<const os::Mapping*> latest_ = nullptr;
  std::mutex mutex_;
  // Smaller ones stay, since another thread may be using them.
  std::vector<std::unique_ptr<os::Mapping>> mappings_;
};

}  // namespace coterie
