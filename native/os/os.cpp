#include "os/os.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <system_error>
#include <unordered_set>

namespace coterie::os {
namespace {

struct Descriptors {
  std::mutex mutex;
  std::unordered_set<int> open;
};

// Never destroyed: service threads may still run while the process exits.
Descriptors& descriptors() {
  static Descriptors* const all = [] {
    pthread_atfork([] { descriptors().mutex.lock(); }, [] { descriptors().mutex.unlock(); },
                   [] {
                     for (int fd : descriptors().open) close(fd);
                     descriptors().open.clear();
                     ++fork_count;
                     descriptors().mutex.unlock();
                   });
    return new Descriptors;
  }();
  return *all;
}

Fd must_open(const char* what, const std::function<int()>& make) {
  Fd fd = Fd::open(make);
  if (!fd) fail(what);
  return fd;
}

}  // namespace

unsigned fork_count = 0;

void fail(const char* what) { throw std::system_error(errno, std::generic_category(), what); }

void yield() { sched_yield(); }

void random_bytes(std::span<std::byte> out) {
  if (getentropy(out.data(), out.size()) != 0) fail("reading random bytes");
}

std::size_t page_size() { return sysconf(_SC_PAGESIZE); }

std::size_t memory_size() {
  struct sysinfo info;
  if (sysinfo(&info) != 0) fail("reading the size of memory");
  return (info.totalram + info.totalswap) * info.mem_unit;
}

std::optional<std::size_t> locked_memory_limit() {
  rlimit limit;
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return {};
  return limit.rlim_cur;
}

std::thread start_thread(const char* name, std::function<void()> body) {
  struct SignalsBlocked {
    sigset_t before;
    SignalsBlocked() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  } inherited_by_the_thread;
  std::thread thread(std::move(body));
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

Fd Fd::open(const std::function<int()>& make) {
  Fd result;
  std::lock_guard lock(descriptors().mutex);
  result.fd_ = make();
  result.born_ = fork_count;
  if (result) descriptors().open.insert(result.fd_);
  return result;
}

Fd Fd::adopt(int fd) {
  return open([fd] { return fd; });
}

Fd& Fd::operator=(Fd&& other) noexcept {
  std::swap(fd_, other.fd_);
  std::swap(born_, other.born_);
  return *this;
}

Fd::~Fd() {
  if (fd_ < 0 || born_ != fork_count) return;
  std::lock_guard lock(descriptors().mutex);
  descriptors().open.erase(fd_);
  close(fd_);
}

BorrowedFd::~BorrowedFd() {
  if (!fd_ || fd_.born_ != fork_count) return;
  std::lock_guard lock(descriptors().mutex);
  descriptors().open.erase(std::exchange(fd_.fd_, -1));
}

void make_nonblocking(const Fd& fd) {
  if (fcntl(fd.get(), F_SETFL, fcntl(fd.get(), F_GETFL) | O_NONBLOCK) != 0) {
    fail("making a descriptor non-blocking");
  }
}

void silence(const Fd& fd) { dup3(make_event()->get(), fd.get(), O_CLOEXEC); }

SharedFd make_segment(std::size_t size, bool reserved) {
  auto segment = std::make_shared<Fd>(
      must_open("creating shared memory", [] { return memfd_create("coterie", MFD_CLOEXEC); }));
  if (reserved) {
    reserve(*segment, 0, size);
  } else if (ftruncate(segment->get(), size) != 0) {
    fail("sizing shared memory");
  }
  return segment;
}

std::size_t segment_size(const Fd& segment) {
  struct stat status;
  if (fstat(segment.get(), &status) != 0) fail("reading the size of shared memory");
  return status.st_size;
}

void reserve(const Fd& segment, std::size_t offset, std::size_t size) {
  // Old kernels undo the whole call when a signal arrives, so a large one might never finish.
  constexpr std::size_t kStep = 2 << 20;
  for (std::size_t done = 0; done < size;) {
    const std::size_t step = std::min(kStep, size - done);
    if (fallocate(segment.get(), 0, offset + done, step) == 0) {
      done += step;
    } else if (errno != EINTR) {
      const int error = errno;
      discard(segment, offset, done);
      errno = error;
      fail("reserving shared memory");
    }
  }
}

void discard(const Fd& segment, std::size_t offset, std::size_t size) {
  while (fallocate(segment.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size) != 0 &&
         errno == EINTR) {
  }
}

Mapping::Mapping(const Fd& segment, std::size_t offset, std::size_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, segment.get(), offset);
  if (data == MAP_FAILED) fail("mapping shared memory");
  data_ = static_cast<std::byte*>(data);
  size_ = size;
}

Mapping Mapping::resized(std::size_t size) const {
  void* data = mremap(data_, 0, size, MREMAP_MAYMOVE);
  if (data == MAP_FAILED) fail("mapping shared memory");
  Mapping mapping;
  mapping.data_ = static_cast<std::byte*>(data);
  mapping.size_ = size;
  return mapping;
}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

Mapping::~Mapping() {
  if (data_) munmap(data_, size_);
}

void Mapping::populate() const {
  constexpr int kPopulateWrite = 23;  // Linux 5.14; older kernels refuse it and fault as usual
  madvise(data_, size_, kPopulateWrite);
}

void Mapping::prefer_node(int node, std::size_t offset, std::size_t size) const {
  constexpr int kPreferred = 1, kBits = 8 * sizeof(long);
  std::vector<unsigned long> mask(node / kBits + 2);
  mask[node / kBits] = 1ul << node % kBits;
  syscall(SYS_mbind, data_ + offset, size, kPreferred, mask.data(), mask.size() * kBits, 0);
}

Memory allocate(std::size_t size) {
  constexpr std::size_t kHugePage = 2 << 20;
  const bool huge = size >= 2 * kHugePage;
  // Asking for an alignment takes several times as long as malloc does. Before glibc 2.38 it also
  // passes over a freed block of just this size, so that each lasting object beside one wastes it.
  void* memory = size < 128 << 10 ? std::malloc(std::max<std::size_t>(size, 1)) : nullptr;
  if (size >= 32 << 10 && (!memory || reinterpret_cast<std::uintptr_t>(memory) % 64 != 0)) {
    std::free(memory);
    if (posix_memalign(&memory, 64, size) != 0) memory = nullptr;
  }
  if (!memory) throw std::bad_alloc();
  if (huge) {
    const std::size_t start = reinterpret_cast<std::uintptr_t>(memory);
    const std::size_t page = round_up(start, page_size());
    madvise(reinterpret_cast<void*>(page), size - (page - start), MADV_HUGEPAGE);
  }
  return Memory(static_cast<std::byte*>(memory));
}

std::size_t read_process(int process, std::uint64_t address, std::span<std::byte> into) {
  const iovec here{into.data(), into.size()}, there{reinterpret_cast<void*>(address), into.size()};
  return std::max<ssize_t>(process_vm_readv(process, &here, 1, &there, 1, 0), 0);
}

void futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t expected, std::uint32_t bits,
                Nanos deadline) {
  const timespec until{deadline / kSecond, deadline % kSecond};
  syscall(SYS_futex, &word, FUTEX_WAIT_BITSET, expected, &until, nullptr, bits);
}

void futex_wake(std::atomic<std::uint32_t>& word, std::uint32_t bits) {
  syscall(SYS_futex, &word, FUTEX_WAKE_BITSET, std::numeric_limits<int>::max(), nullptr, nullptr,
          bits);
}

SharedFd make_event() {
  return std::make_shared<Fd>(
      must_open("creating an event", [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }));
}

void raise_event(const Fd& event) { eventfd_write(event.get(), 1); }

void clear_event(const Fd& event) {
  eventfd_t count;
  eventfd_read(event.get(), &count);
}

Poller::Poller()
    : epoll_(must_open("creating a poller", [] { return epoll_create1(EPOLL_CLOEXEC); })) {}

void Poller::watch(const Fd& fd, unsigned interest, std::uint64_t tag) {
  epoll_event event{};
  if (interest & kRead) event.events |= EPOLLIN;
  if (interest & kWrite) event.events |= EPOLLOUT;
  if (interest & kOnce) event.events |= EPOLLONESHOT;
  event.data.u64 = tag;
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, fd.get(), &event) == 0) return;
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd.get(), &event) != 0) fail("watching a socket");
}

void Poller::forget(const Fd& fd) { epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd.get(), nullptr); }

std::size_t Poller::wait(std::span<std::uint64_t> tags, Nanos timeout) {
  constexpr std::size_t kMost = 64;
  epoll_event events[kMost];
  const Nanos bounded = std::clamp<Nanos>(timeout, 0, 3600 * kSecond);
  const int count = epoll_wait(epoll_.get(), events, std::min(kMost, tags.size()),
                               (bounded + kMillisecond - 1) / kMillisecond);
  for (int i = 0; i < count; ++i) tags[i] = events[i].data.u64;
  return std::max(count, 0);
}

}  // namespace coterie::os
