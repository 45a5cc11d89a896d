#include "os/pages.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <string_view>

namespace coterie::os {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr int kPopulateWrite = 23;  // Linux 5.14

}  // namespace

// Copying the pages here would lose a write that came between the copy and the swap. So the mapping
// becomes copy-on-write, and the kernel copies each page while it holds up that page's writers.
bool make_private(std::span<std::byte> pages, const Fd& segment, std::size_t offset) noexcept {
  const auto map = [&](int flags) {
    return mmap(pages.data(), pages.size(), kReadWrite, flags | MAP_FIXED, segment.get(), offset) !=
           MAP_FAILED;
  };
  if (!map(MAP_PRIVATE | MAP_NORESERVE)) {
    map(MAP_SHARED);  // some kernels have removed the old mapping by the time they refuse
    return false;
  }
  // Until a page is written, it still shows what others write to the segment.
  if (madvise(pages.data(), pages.size(), kPopulateWrite) == 0) return true;
  for (std::size_t at = 0; at < pages.size(); at += page_size()) {
    std::atomic_ref first(pages[at]);
    for (std::byte seen = first.load(); !first.compare_exchange_weak(seen, seen);) {
    }
  }
  return true;
}

void Snapshot::update(std::span<const std::byte> pages) noexcept {
  if (copy_.empty()) {
    void* const made = mmap(nullptr, pages.size(), kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (made == MAP_FAILED) return;
    copy_ = {static_cast<std::byte*>(made), pages.size()};
    madvise(made, pages.size(), MADV_HUGEPAGE);
    madvise(made, pages.size(), kPopulateWrite);
    std::memcpy(made, pages.data(), pages.size());
    return;
  }
  const std::size_t page = page_size();
  for (std::size_t at = 0; at < pages.size(); at += page) {
    if (std::memcmp(&copy_[at], &pages[at], page) != 0) std::memcpy(&copy_[at], &pages[at], page);
  }
}

void Snapshot::replace(std::span<std::byte> pages) noexcept {
  if (!copy_.empty() && mremap(copy_.data(), copy_.size(), copy_.size(),
                               MREMAP_MAYMOVE | MREMAP_FIXED, pages.data()) != MAP_FAILED) {
    copy_ = {};
    return;
  }
  clear();
  mprotect(pages.data(), pages.size(), PROT_NONE);
  constexpr std::string_view kWords =
      "coterie: there was no memory to copy a shared array for this forked child, which will crash "
      "if it uses that array. Free some memory, or start processes by spawn or forkserver\n";
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, kWords.data(), kWords.size());
}

void Snapshot::clear() noexcept {
  if (!copy_.empty()) munmap(copy_.data(), copy_.size());
  copy_ = {};
}

void on_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  if (pthread_atfork(before, in_parent, in_child) != 0) throw std::bad_alloc();
}

}  // namespace coterie::os
