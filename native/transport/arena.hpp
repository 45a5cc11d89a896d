// Shared arrays. They all come from one segment for each process, which peers map once.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "os/os.hpp"

namespace coterie {

class Arena {
 public:
  // This process's. A forked child gets one of its own.
  static Arena& get();

  const os::SharedFd& segment() const { return segment_; }

  // Zeroed, and aligned to a page.
  std::byte* allocate(std::size_t size);
  void free(std::byte* data);

  // Where peers find a range of this process's memory, if they can.
  std::optional<std::uint64_t> locate(const std::byte* data, std::size_t size);
  // Cuts peers off from a range that they were allowed to write: a frozen one might wake and do so
  // at any time. The array keeps its contents and address, but is private from here on.
  void retire(const std::byte* data, std::size_t size);
  // Like `locate`, for those that go on using the pages. Until `end_lease`, `cut_off` runs, under
  // the arena's lock, before any of them are swapped.
  std::optional<std::uint64_t> lease(const std::byte* data, std::size_t size, const void* holder,
                                     std::function<void()> cut_off);
  void end_lease(const void* holder);

 private:
  struct Block {
    os::Mapping mapping;
    std::uint64_t offset;
    bool retired = false;
  };

  struct Lease {
    std::span<const std::byte> range;
    std::function<void()> cut_off;
  };

  Block* find(const std::byte* data, std::size_t size);
  std::uint64_t take(std::size_t size);
  void give_back(std::uint64_t offset, std::size_t size);

  const unsigned born_ = os::fork_count;
  const os::SharedFd segment_ = os::make_segment(0);
  std::mutex mutex_;
  std::map<const std::byte*, Block> blocks_;
  std::map<std::uint64_t, std::size_t> holes_;
  std::map<const void*, Lease> leases_;
  std::uint64_t end_ = 0;
};

// A peer's arena, mapped as far as it has been needed. Any thread may use it.
class ArenaView {
 public:
  explicit ArenaView(os::Fd segment) : segment_(std::move(segment)) {}

  std::byte* at(std::uint64_t offset, std::size_t size) {
    const os::Mapping* mapping = latest_.load(std::memory_order_acquire);
    if (!mapping || offset + size > mapping->size()) mapping = &grow(offset + size);
    return mapping->data() + offset;
  }

 private:
  const os::Mapping& grow(std::size_t size);

  const os::Fd segment_;
  std::atomic<const os::Mapping*> latest_ = nullptr;
  std::mutex mutex_;
  // Smaller ones stay, since another thread may be using them.
  std::vector<std::unique_ptr<os::Mapping>> mappings_;
};

}  // namespace coterie
