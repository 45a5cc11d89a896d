// The shared-memory protocol for ThreadSanitizer, with three ranks as threads of one process.
//
// The sanitizer knows memory by its address, so all mappings of a segment get the same one. With an
// argument, "stamp" or "receipt", those release stores are relaxed, and it must report a race.
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "calls.hpp"
#include "communicator/world.hpp"
#include "engine/collectives.hpp"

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

int __wrap_munmap(void*, std::size_t) { return 0; }

void __wrap___tsan_atomic32_store(void* at, int value, int order) {
  const bool weaken = order == __ATOMIC_RELEASE &&
                      reinterpret_cast<std::intptr_t>(at) % std::ptrdiff_t{shm::kApart} == weakened;
  __real___tsan_atomic32_store(at, value, weaken ? __ATOMIC_RELAXED : order);
}
}

namespace {

using Numbers = std::span<std::int32_t>;

Numbers shared(std::size_t count) {
  return {reinterpret_cast<std::int32_t*>(Arena::get().allocate(4 * count)), count};
}

struct NoInterpreter final : Caller {
  void step_aside() override {}
  bool check(Nanos waited) override { return waited < 60 * kSecond; }
};

template <class Base>
struct Driver {
  Progress advance() { return base.advance(); }
  void arm() { base.arm(); }
  Nanos supervise(Nanos now) { return base.supervise(now); }
  int awaited() const { return -1; }
  void charge(int, Nanos) {}

  Base& base;
  const std::uint32_t bell = base.bell;
  const std::atomic<std::uint64_t>& moves = base.moves;
};

class Rank {
 public:
  Rank(int rank, std::vector<os::Address> addresses, std::vector<os::Fd> listeners)
      : world_(rank, {1, 2}, std::move(addresses), std::move(listeners), true, {}),
        membership_(whole_group(world_.control())),
        // So little room that slots, pair buffers and the ring are used again all the time.
        collectives_(std::make_shared<Collectives>(world_.control(), membership_,
                                                   Channel::Capacity{8, 8192, 512})),
        rank_(rank) {
    for (auto& window : windows_) {
      const bool mapped = &window == &windows_[1];
      const Numbers array = mapped ? shared(kMost) : Numbers(served_);
      const rma::Memory memory(std::as_writable_bytes(array).data(), 4, {{kMost, 4}}, Type::kInt32,
                               true);
      window = std::make_shared<rma::Window>(kWindow + mapped, membership_, memory, 16);
      keys.push_back(world_.rma_engine().open(window));
    }
  }

  void run(const std::deque<Rank>& ranks) {
    all_reduce(0, 1, false, false);  // after which each knows the others' arenas
    for (std::size_t i = 0; i < 2; ++i) {
      std::vector<rma::RmaEngine::Keys> theirs;
      for (const Rank& each : ranks) theirs.push_back(each.keys[i][rank_]);
      const auto routes = world_.rma_engine().connect(*windows_[i], {kMost, kMost, kMost}, theirs);
      CHECK(routes[ahead()] == (i ? "mapped" : "served"));
    }
    for (int turn = 1; turn <= kTurns; ++turn) {
      const std::size_t count = kCounts[turn % std::size(kCounts)];
      all_reduce(turn, count, turn % 3 == 0, turn % 5 == 0);
      if (turn % 2 == 0) pass_on(turn, count);
      if (turn % 4 == 0) put(turn, count, windows_[turn / 4 % 2]);
    }
    all_reduce(0, 1, false, false);
  }

  std::vector<std::vector<rma::RmaEngine::Keys>> keys;  // by window and rank

 private:
  int ahead() const { return (rank_ + 1) % kRanks; }
  int behind() const { return (rank_ + kRanks - 1) % kRanks; }
  static bool all_are(Numbers numbers, int value) {
    return std::ranges::count(numbers, value) == std::ssize(numbers);
  }

  template <class Base>
  void await(Base& base, Task& task) {
    Driver<Base> driver{base};
    NoInterpreter caller;
    CHECK(wait(driver, task, world_.control().doorbell(), world_.patience(), caller) &&
          !task.failure);
  }

  // Shared arrays are lent, or in every other turn worked on in place.
  void all_reduce(int turn, std::size_t count, bool is_shared, bool in_background) {
    const Numbers in = (is_shared ? shared_in_ : Numbers(in_)).first(count);
    const Numbers out = (is_shared ? shared_out_ : Numbers(out_)).first(count);
    std::ranges::fill(in, turn + rank_);
    Recipe recipe = testing::all_reduce(*membership_, 4 * count);
    if (is_shared) recipe.least_chunk = recipe.most_chunk = 1 << 20;  // all of it is lent
    if (is_shared && turn % 2) meet_in_place(recipe, count);
    const auto job = std::make_shared<Job>(recipe, std::as_bytes(in), std::as_writable_bytes(out));
    job->call = collectives_->issue();
    if (in_background) {
      collectives_->submit(job);
      world_.engage(collectives_);
      while (!job->is_done() || !collectives_->is_idle()) usleep(200);
    } else {
      Collectives::Direct direct(*collectives_, *job);
      direct.start(false);
      await(direct, *job);
    }
    CHECK(all_are(out, kRanks * turn + kRanks * (kRanks - 1) / 2));
  }

  void meet_in_place(Recipe& recipe, std::size_t count) {
    const Step &send = recipe.plan->steps[0], &reduce = recipe.plan->steps[1];
    const Step offer{Step::Verb::kOffer, 0, {kIn, -1}, false, false, {}, send.to};
    const Step meet{Step::Verb::kMeet, 1, {kOut, rank_}, false, false, reduce.sources};
    recipe.shared_plan = std::make_shared<Plan>(Plan{{offer, meet}});
    for (std::size_t i = 0; i < kRanks; ++i) {
      const std::size_t start = count * i / kRanks, end = count * (i + 1) / kRanks;
      recipe.shared_blocks.push_back({4 * start, 4 * (end - start)});
    }
  }

  void pass_on(int turn, std::size_t count) {
    const Numbers in = Numbers(in_).first(count), out = Numbers(out_).first(count);
    std::ranges::fill(in, turn + rank_);
    const auto send = std::make_shared<Job>(message(Recipe::Action::kSend, ahead(), turn),
                                            std::as_bytes(in), std::span<std::byte>());
    const auto receive = std::make_shared<Job>(message(Recipe::Action::kReceive, behind(), turn),
                                               os::Bytes(), std::as_writable_bytes(out));
    for (const auto& job : {send, receive}) world_.messages().submit(membership_, job);
    world_.engage_messages();
    for (const auto& job : {send, receive}) await(world_.messages(), *job);
    CHECK(all_are(out, turn + behind()));
  }

  void put(int turn, std::size_t count, const std::shared_ptr<rma::Window>& window) {
    const Numbers in = Numbers(in_).first(count);
    std::ranges::fill(in, turn + rank_);
    const auto call =
        transfer(membership_, ahead(), rma::Verb::kWrite, std::as_writable_bytes(in), 0);
    world_.rma_engine().origin->submit(window, ahead(), call);
    await(*world_.rma_engine().origin, *call);
    all_reduce(turn, 1, false, false);
    const auto own = reinterpret_cast<std::int32_t*>(window->memory.at(0));
    CHECK(all_are({own, count}, turn + behind()));
  }

  World world_;
  const std::shared_ptr<Membership> membership_;
  const std::shared_ptr<Collectives> collectives_;
  const int rank_;
  std::array<std::int32_t, kMost> in_, out_, served_;
  const Numbers shared_in_ = shared(kMost), shared_out_ = shared(kMost);
  std::shared_ptr<rma::Window> windows_[2];
};

os::Fd listen_at(const std::string& name) {
  os::Fd fd = os::Fd::adopt(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0));
  sockaddr_un address{AF_UNIX};
  const socklen_t size = offsetof(sockaddr_un, sun_path) + 1 + name.size();
  name.copy(address.sun_path + 1, name.size());
  CHECK(bind(fd.get(), reinterpret_cast<sockaddr*>(&address), size) == 0);
  CHECK(listen(fd.get(), kRanks) == 0);
  return fd;
}

}  // namespace

int main(int count, char** arguments) {
  if (count > 1) weakened = std::string(arguments[1]) == "stamp" ? offsetof(Header, stamp) : 0;
  std::vector<os::Address> addresses;
  std::vector<os::Fd> listeners[kRanks];
  for (int rank = 0; rank < kRanks; ++rank) {
    addresses.push_back({"coterie-" + std::to_string(getpid()) + "-" + std::to_string(rank)});
    listeners[rank].push_back(listen_at(addresses.back().host));
  }
  std::deque<Rank> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks.emplace_back(rank, addresses, std::move(listeners[rank]));
  }
  std::vector<std::jthread> threads;
  for (Rank& rank : ranks) threads.emplace_back([&] { rank.run(ranks); });
  threads.clear();
  std::printf("%d turns on %d ranks, all results right\n", kTurns, kRanks);
  std::exit(0);  // with the service threads asleep, since no Group is here to end the worlds
}
