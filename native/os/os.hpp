// Time, descriptors, shared memory and sleeping. With os/net.hpp, the only users of Linux calls.
#pragma once

#include <time.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <utility>

// For a definition on the path of a small call, which the linker then inlines across files. Left to
// itself it takes them for cold, and their calls cost a fifth of the time.
#define COTERIE_HOT [[gnu::always_inline]]

namespace coterie {

using Nanos = std::int64_t;
constexpr Nanos kMicrosecond = 1'000;
constexpr Nanos kMillisecond = 1'000'000;
constexpr Nanos kSecond = 1'000'000'000;
// Far enough from the top that adding a time to it can't overflow.
constexpr Nanos kNever = std::numeric_limits<Nanos>::max() / 2;

constexpr std::size_t round_up(std::size_t n, std::size_t unit) {
  return (n + unit - 1) / unit * unit;
}

namespace os {

inline Nanos now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

// Tells the core that this is a spin loop.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

inline void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  asm("prefetchw %0" : : "m"(*static_cast<const char*>(address)));  // the builtin needs a flag
#else
  __builtin_prefetch(address, 1);
#endif
}

void yield();

void random_bytes(std::span<std::byte> out);
std::size_t page_size();
std::size_t memory_size();
// How many bytes this process may pin, if there is a limit.
std::optional<std::size_t> locked_memory_limit();

// Starts a thread that takes no signals, so that they reach the interpreter's threads.
std::thread start_thread(const char* name, std::function<void()> body);

// How many forks lie between the first process and this one. An object that remembers another
// count was inherited: its descriptors are closed, its threads are gone and its locks may be held.
extern unsigned fork_count;

// A descriptor that is closed in forked children, where it would hide this process's death.
class Fd {
 public:
  Fd() = default;
  // Runs `make` while no fork can happen. If it returns -1 the result is empty and errno is kept.
  static Fd open(const std::function<int()>& make);
  static Fd adopt(int fd);
  Fd(Fd&& other) noexcept { *this = std::move(other); }
  Fd& operator=(Fd&& other) noexcept;
  ~Fd();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  friend class BorrowedFd;

  int fd_ = -1;
  unsigned born_ = 0;
};
using SharedFd = std::shared_ptr<const Fd>;

// A library's descriptor. Forked children get it closed too, but here the library closes it, later.
class BorrowedFd {
 public:
  BorrowedFd() = default;
  explicit BorrowedFd(int fd) : fd_(Fd::adopt(fd)) {}
  BorrowedFd& operator=(BorrowedFd&&) = default;
  ~BorrowedFd();

  const Fd& fd() const { return fd_; }

 private:
  Fd fd_;
};

void make_nonblocking(const Fd& fd);
// Closes what a descriptor refers to, and keeps its number for something that is never ready.
void silence(const Fd& fd);

// Throws std::system_error for errno.
[[noreturn]] void fail(const char* what);

// Shared memory that has no name, and so goes away with its last user however that ends.
SharedFd make_segment(std::size_t size, bool reserved = true);
std::size_t segment_size(const Fd& segment);
// Commits pages now, so that a shortage is an error here and not a SIGBUS later.
void reserve(const Fd& segment, std::size_t offset, std::size_t size);
void discard(const Fd& segment, std::size_t offset, std::size_t size);

class Mapping {
 public:
  Mapping() = default;
  Mapping(const Fd& segment, std::size_t offset, std::size_t size);
  explicit Mapping(const Fd& segment) : Mapping(segment, 0, segment_size(segment)) {}
  Mapping(Mapping&& other) noexcept { *this = std::move(other); }
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  // Another mapping that starts where this one does. It needs no descriptor.
  Mapping resized(std::size_t size) const;

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }
  // Fills the page table now rather than by one fault for each page.
  void populate() const;
  // For pages that are yet to be taken. It is only advice, which a container may refuse.
  void prefer_node(int node, std::size_t offset, std::size_t size) const;

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};
using Memory = std::unique_ptr<std::byte[], Free>;
// Private memory that suits any type. If it is large it is aligned to a cache line, or lies on huge
// pages. Throws std::bad_alloc.
Memory allocate(std::size_t size);

// Copies from another process's memory, and returns how many bytes it got. That takes the right to
// trace the process, and memory that the kernel can pin.
std::size_t read_process(int process, std::uint64_t address, std::span<std::byte> into);

// Sleeps while `word` is `expected`, until `deadline` or a wake that shares one of `bits`.
void futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t expected, std::uint32_t bits,
                Nanos deadline);
void futex_wake(std::atomic<std::uint32_t>& word, std::uint32_t bits);

// A flag that a Poller can wait for.
SharedFd make_event();
void raise_event(const Fd& event);
void clear_event(const Fd& event);

class Poller {
 public:
  enum Interest : unsigned { kRead = 1, kWrite = 2, kOnce = 4 };

  Poller();
  // Sets what to wait for on `fd`. Closing `fd` ends the watch.
  void watch(const Fd& fd, unsigned interest, std::uint64_t tag);
  void forget(const Fd& fd);
  // Fills `tags` with those of the descriptors that are ready, and returns how many.
  std::size_t wait(std::span<std::uint64_t> tags, Nanos timeout);

 private:
  Fd epoll_;
};

}  // namespace os
}  // namespace coterie
