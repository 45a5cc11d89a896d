// The core for ThreadSanitizer, with three ranks as threads of one process.
//
// The sanitizer knows memory by its address, so all mappings of a segment get the same one. With an
// argument, "stamp" or "receipt", those release stores are relaxed, and it must report a race.
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "calls.hpp"

using namespace coterie;
using namespace coterie::testing;

namespace {

constexpr int kRanks = 3, kTurns = 400;
constexpr std::size_t kCounts[] = {1, 8, 24, 100, 1024, 5000, 20'000}, kMost = 20'000;
std::ptrdiff_t weakened = -1;  // where in their 128 bytes the words lie

}  // namespace

extern "C" {

void* __real_mmap64(void*, std::size_t, int, int, int, off_t);
void __real___tsan_atomic32_store(void*, int, int);

void* __wrap_mmap64(void* at, std::size_t size, int access, int flags, int fd, off_t offset) {
  struct stat file;
  if (fstat(fd, &file) != 0) return __real_mmap64(at, size, access, flags, fd, offset);
  static std::mutex mutex;
  static std::map<ino_t, char*> segments;
  std::lock_guard lock(mutex);
  char*& start = segments[file.st_ino];
  if (!start) start = static_cast<char*>(__real_mmap64(nullptr, 64 << 20, access, flags, fd, 0));
  return start + offset;
}

void* __wrap_mremap(void* start, std::size_t, std::size_t, int) { return start; }

int __wrap_munmap(void*, std::size_t) { return 0; }

void __wrap___tsan_atomic32_store(void* at, int value, int order) {
  const bool weaken = order == __ATOMIC_RELEASE &&
                      reinterpret_cast<std::intptr_t>(at) % std::ptrdiff_t{shm::kApart} == weakened;
  __real___tsan_atomic32_store(at, value, weaken ? __ATOMIC_RELAXED : order);
}
}

namespace {

using Numbers = std::span<std::int32_t>;

std::span<std::byte> bytes_of(Numbers numbers) { return std::as_writable_bytes(numbers); }

Numbers shared(std::size_t count) {
  return {reinterpret_cast<std::int32_t*>(Arena::get().allocate(4 * count)), count};
}

struct NoInterpreter final : Caller {
  void step_aside() override {}
  bool check(Nanos waited) override { return waited < 60 * kSecond; }
};

class Rank {
 public:
  Rank(int rank, std::vector<os::Address> addresses, std::vector<os::Fd> listeners)
      : world_(std::make_shared<World>(rank, tls::Key{1, 2}, std::move(addresses),
                                       std::move(listeners), true, verbs::Fabric())),
        planner_(planner_for(rank, kRanks, true)),
        rank_(rank) {
    for (auto& window : windows_) {
      const bool mapped = &window == &windows_[1];
      const Numbers array = mapped ? shared(kMost) : Numbers(served_);
      const rma::Memory memory(bytes_of(array).data(), 4, {{kMost, 4}}, Type::kInt32, true);
      window =
          std::make_shared<rma::Window>(kWindow + mapped, group_->shared_membership(), memory, 16);
      keys.push_back(world_->rma_engine().open(window));
    }
  }

  void run(const std::deque<Rank>& ranks) {
    all_reduce(*group_, 0, 1);  // after which each knows the others' arenas
    for (std::size_t i = 0; i < 2; ++i) {
      std::vector<rma::RmaEngine::Keys> theirs;
      for (const Rank& each : ranks) theirs.push_back(each.keys[i][rank_]);
      const auto routes = world_->rma_engine().connect(*windows_[i], {kMost, kMost, kMost}, theirs);
      CHECK(routes[ahead()] == (i ? "mapped" : "served"));
    }
    std::jthread other([this] { use_short_lived_groups(); });
    for (int turn = 1; turn <= kTurns; ++turn) {
      const std::size_t count = kCounts[turn % std::size(kCounts)];
      all_reduce(*group_, turn, count);
      if (turn % 2 == 0) pass_on(*group_, turn, count);
      if (turn % 4 == 0) put(turn, count, windows_[turn / 4 % 2]);
    }
    other.join();
    all_reduce(*group_, 0, 1);
  }

  std::vector<std::vector<rma::RmaEngine::Keys>> keys;  // by window and rank

 private:
  int ahead() const { return (rank_ + 1) % kRanks; }
  int behind() const { return (rank_ + kRanks - 1) % kRanks; }
  static bool all_are(Numbers numbers, int value) {
    return std::ranges::count(numbers, value) == std::ssize(numbers);
  }
  std::unique_ptr<Communicator> open_group(std::uint64_t id) {
    return std::make_unique<Communicator>(world_, id, std::vector{0, 1, 2}, planner_, kNever);
  }

  // Each begins on the message engine's channels, which the first thread uses too. The longer-lived
  // get their own.
  void use_short_lived_groups() {
    for (int number = 1; number <= 12; ++number) {
      const auto group = open_group(100 + number);
      for (int turn = 1; turn <= 2 * number; ++turn) {
        const std::size_t count = kCounts[(number + turn) % std::size(kCounts)];
        all_reduce(*group, turn, count);
        if (turn % 3 == 1) pass_on(*group, turn, count);
      }
      NoInterpreter caller;
      group->close("", caller);
    }
  }

  // A shared input is lent, or with a shared output worked on in place. In some turns the service
  // thread makes the call.
  void all_reduce(Communicator& group, int turn, std::size_t count) {
    std::vector<std::int32_t> own_in(count), own_out(count);
    const bool is_shared = &group == group_.get() && turn % 3 == 1;
    const Numbers in = is_shared ? shared_in_.first(count) : own_in;
    const Numbers out = is_shared && turn % 2 ? shared_out_.first(count) : own_out;
    std::ranges::fill(in, turn + rank_);
    const auto request = sum(*planner_, bytes_of(in), bytes_of(out));
    NoInterpreter caller;
    if (turn % 5 == 1) {
      group.start(*request);
      while (!request->is_done()) usleep(200);
    } else if (turn % 5 == 2) {
      group.start(*request);
      CHECK(group.wait(*request, caller));
    } else {
      CHECK(group.run(*request, caller));
    }
    CHECK(!request->failure && all_are(out, kRanks * turn + kRanks * (kRanks - 1) / 2));
  }

  void pass_on(Communicator& group, int turn, std::size_t count) {
    std::vector<std::int32_t> in(count, turn + rank_), out(count);
    const auto send = message(Kind::kSend, ahead(), turn, bytes_of(in), turn % 3 == 0);
    const auto receive = turn % 4 ? message(Kind::kRecv, behind(), turn, bytes_of(out))
                                  : message(Kind::kRecv, -1, std::nullopt, bytes_of(out));
    NoInterpreter caller;
    CHECK(group.start(*send, caller) && group.run(*receive, caller) && group.wait(*send, caller));
    CHECK(!send->failure && !receive->failure && all_are(out, turn + behind()));
  }

  void put(int turn, std::size_t count, const std::shared_ptr<rma::Window>& window) {
    std::vector<std::int32_t> in(count, turn + rank_);
    const auto call =
        transfer(group_->shared_membership(), ahead(), rma::Verb::kWrite, bytes_of(in), 0);
    call->engine = world_->rma_engine().origin;
    world_->rma_engine().origin->submit(window, ahead(), call);
    NoInterpreter caller;
    CHECK(group_->wait(*call, caller) && !call->failure);
    all_reduce(*group_, turn, 1);
    const auto own = reinterpret_cast<std::int32_t*>(window->memory.at(0));
    CHECK(all_are({own, count}, turn + behind()));
  }

  const std::shared_ptr<World> world_;
  const std::shared_ptr<Planner> planner_;
  const std::unique_ptr<Communicator> group_ = open_group(kGroup);
  const int rank_;
  std::array<std::int32_t, kMost> served_;
  const Numbers shared_in_ = shared(kMost), shared_out_ = shared(kMost);
  std::shared_ptr<rma::Window> windows_[2];
};

os::Fd bind_to(const std::string& name, int type) {
  os::Fd fd = os::Fd::adopt(socket(AF_UNIX, type | SOCK_NONBLOCK, 0));
  sockaddr_un address{AF_UNIX};
  const socklen_t size = offsetof(sockaddr_un, sun_path) + 1 + name.size();
  name.copy(address.sun_path + 1, name.size());
  CHECK(bind(fd.get(), reinterpret_cast<sockaddr*>(&address), size) == 0);
  CHECK(type == SOCK_DGRAM || listen(fd.get(), 64) == 0);
  return fd;
}

}  // namespace

int main(int count, char** arguments) {
  if (count > 1) weakened = std::string(arguments[1]) == "stamp" ? offsetof(Header, stamp) : 0;
  std::vector<os::Address> addresses;
  std::vector<os::Fd> listeners[kRanks];
  for (int rank = 0; rank < kRanks; ++rank) {
    addresses.push_back({"coterie-" + std::to_string(getpid()) + "-" + std::to_string(rank)});
    listeners[rank].push_back(bind_to(addresses.back().host, SOCK_STREAM));
    listeners[rank].push_back(bind_to(addresses.back().host + "-wake", SOCK_DGRAM));
    listeners[rank].push_back(bind_to(addresses.back().host + "-segments", SOCK_SEQPACKET));
  }
  std::deque<Rank> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks.emplace_back(rank, addresses, std::move(listeners[rank]));
  }
  std::vector<std::jthread> threads;
  for (Rank& rank : ranks) threads.emplace_back([&] { rank.run(ranks); });
  threads.clear();
  std::printf("%d turns on %d ranks, all results right\n", kTurns, kRanks);
  std::exit(0);  // with the service threads asleep, since the first groups are never closed
}
