#include "communicator/world.hpp"

#include <algorithm>

namespace coterie {
namespace {

// Spinning helps only while every rank has a core to itself. Such a rank also stays awake for as
// long as steps of a program commonly differ, since being woken takes tens of microseconds.
constexpr Patience kWithOwnCore{50 * kMicrosecond, 5 * kMillisecond}, kCrowded{0, kMillisecond};
constexpr Nanos kNap = kMillisecond;
// The service thread shares cores with the program, so it goes to sleep much sooner than a caller.
constexpr Nanos kServicePolls = 20 * kMicrosecond;
// The end of a world waits this long for something to move, and at most that long in all.
constexpr Nanos kLingerStalled = kSecond, kLingerInAll = 10 * kSecond;

}  // namespace

World::World(int rank, const tls::Key& key, std::vector<os::Address> addresses,
             std::vector<os::Fd> listeners, bool crowded, verbs::Fabric fabric)
    : control_(rank, key, std::move(addresses), std::move(listeners), std::move(fabric)),
      messages_(std::make_shared<Messages>(control_)),
      patience_(crowded ? kCrowded : kWithOwnCore),
      service_(os::start_thread("coterie", [this] { serve(); })) {}

void World::wake_for(std::shared_ptr<Engine> engine) {
  {
    std::lock_guard lock(engaged_mutex_);
    if (stopping_) return;
    engaged_.insert(std::move(engine));
  }
  control_.wake_service();
}

rma::RmaEngine& World::rma_engine() {
  if (!rma_engine_) {
    rma_engine_ = std::make_unique<rma::RmaEngine>(control_);
    std::lock_guard lock(engaged_mutex_);
    resident_ = rma_engine_->target;
    control_.wake_service();
  }
  return *rma_engine_;
}

void World::serve() {
  std::uint64_t tags[64];
  for (Nanos next = 0; !stopping_;) {
    const Nanos timeout = next - os::now();
    std::size_t ready = control_.poller().wait(tags, timeout);
    // A stop cuts a sleep short. What the others said meanwhile comes before their requests.
    if (ready == 0 && timeout > 0) ready = control_.poller().wait(tags, 0);
    std::unique_lock lock(control_.mutex);
    try {
      next = control_.serve(std::span(tags, ready));
      lock.unlock();
      if (control_.has_new_drain_request()) engage_messages();
      next = std::min(next, drive_engines());
    } catch (const std::exception&) {
      // Out of memory or of watches. The calls that this holds up still have their deadlines.
      next = os::now() + kTick;
    }
  }
}

// Returns when to come back if nothing rings. On a crowded host a yield can take many milliseconds,
// in which no rank gets an answer, so all engines share each one.
Nanos World::drive_engines() {
  std::unique_lock lock(engaged_mutex_);
  if (resident_ && !resident_->is_idle()) engaged_.insert(resident_);
  if (engaged_.empty()) return kNever;
  std::vector engines(engaged_.begin(), engaged_.end());
  lock.unlock();
  // First, so that a call which comes after this either is seen below or wakes this thread.
  const Nanos begun = os::now();
  Nanos next = begun + kTick;
  for (const auto& engine : engines) {
    using enum Engine::Attention;
    auto napping = kNapping;
    if (begun >= engine->naps_until &&
        !engine->attention.compare_exchange_strong(napping, kAsleep) && napping == kEngagedAgain) {
      engine->attention = kNapping, engine->naps_until = begun + kNap;
    }
    if (begun < engine->naps_until) next = std::min(next, engine->naps_until);
  }
  // The last of an engine's drivers engages it again.
  std::erase_if(engines, [](const auto& engine) { return engine->drivers > 0; });

  const auto count_moves = [&] {
    std::uint64_t moves = 0;
    for (const auto& engine : engines) moves += engine->moves;
    return moves;
  };
  const std::uint64_t moves = count_moves();
  bool moved = false;
  // Returns whether nothing has moved, though something has yet to.
  const auto poll = [&] {
    for (const auto& engine : engines) moved |= engine->advance() == Progress::kMoved;
    return !moved && !std::ranges::all_of(engines, &Engine::is_idle);
  };
  bool stalled = poll();
  while (stalled && os::now() < last_move_ + kServicePolls) os::yield(), stalled = poll();
  if (stalled) {
    for (const auto& engine : engines) {
      if (!engine->is_idle()) control_.doorbell().arm_service(engine->bell), engine->arm();
    }
    os::yield();
    poll();
  }

  const Nanos now = os::now();
  for (const auto& engine : engines) {
    if (engine->is_idle() || (moved && now < engine->next_supervision)) continue;
    engine->next_supervision = now + kTick;
    next = std::min(next, engine->supervise(now));
  }
  if (moved || count_moves() != moves) return last_move_ = os::now();
  lock.lock();
  for (const auto& engine : engines) {
    if (engine->is_idle() && engine->attention == Engine::Attention::kAsleep)
      engaged_.erase(engine);
  }
  return next;
}

void World::linger(const Engine& engine, Nanos patience, const std::function<bool()>& busy) {
  const Nanos start = os::now();
  Nanos moved = start;
  for (std::uint64_t moves = 0;;) {
    const std::uint32_t seen = Completions::count();
    const Nanos now = os::now();
    const std::uint64_t total = engine.moves + messages_->moves;
    if (std::exchange(moves, total) != total) moved = now;
    if (now > moved + patience || now > start + kLingerInAll || !busy()) return;
    Completions::sleep(seen, now + kMillisecond);
  }
}

std::vector<Blame> World::deliver(Nanos timeout, const std::function<bool()>& may_wait) {
  for (const Nanos start = os::now();;) {
    const std::uint32_t seen = Completions::count();
    const Nanos now = os::now();
    std::vector<Blame> blames = messages_->undelivered(now);
    const bool hopeless = std::ranges::count(blames, Cause::kSlow, &Blame::cause) == 0;
    if (hopeless || now - start > timeout || !may_wait()) return blames;
    Completions::sleep(seen, now + std::clamp((now - start) / 16, kMillisecond, kTick));
  }
}

bool World::close_group() {
  if (--groups_ == 0) return true;
  release_group();
  return false;
}

void World::say_goodbye(const std::string& error, const std::function<bool()>& may_wait) {
  {
    std::lock_guard lock(control_.mutex);
    control_.say_goodbye(error);
  }
  linger(*messages_, kLingerStalled, [&] {
    if (!may_wait()) return false;
    std::lock_guard lock(control_.mutex);
    return control_.has_unsent();
  });
  release_group();
}

void World::release_group() {
  if (--holds_ > 0) return;
  stop();
  messages_->shut();
  if (rma_engine_) rma_engine_->shut();
  std::lock_guard lock(control_.mutex);
  control_.hang_up();
}

void World::stop() {
  if (!service_.joinable()) return;
  stopping_ = true;
  control_.wake_service();
  service_.join();
  std::lock_guard lock(engaged_mutex_);
  engaged_.clear();
  resident_.reset();
}

}  // namespace coterie
