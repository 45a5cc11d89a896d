#include "communicator/communicator.hpp"

namespace coterie {
namespace {

using Lock = std::unique_lock<os::BiasedLock>;

// A wait that begins this soon after its call would have been better off without the service
// thread.
constexpr Nanos kAtOnce = 50 * kMicrosecond;

// Gives `wait` what it needs beyond an engine: the account of who was waited for, and how long.
template <class Base>
struct Accounted {
  Base& base;
  Membership& membership;
  const Collectives* collectives;  // null for a message
  int member;
  Nanos& waited;
  const std::atomic<std::uint32_t>& bell = base.bell;
  const std::atomic<std::uint64_t>& moves = base.moves;

  COTERIE_HOT Progress advance() { return base.advance(); }
  void arm() { base.arm(); }
  Nanos supervise(Nanos now) { return base.supervise(now); }
  int awaited() const { return collectives ? collectives->awaited() : member; }
  void charge(int to, Nanos time) {
    waited += time;
    if (to >= 0) membership.waited[to].fetch_add(time, std::memory_order_relaxed);
  }
};

// Drives the message engine for a blocking send, and commits the send only after a last look for
// signals. None can then come between its delivery and its return, but for an instant.
struct Committing {
  Messages& messages;
  Message& send;
  Caller& caller;
  bool broke_off = false;
  const std::atomic<std::uint32_t>& bell = messages.bell;
  const std::atomic<std::uint64_t>& moves = messages.moves;

  Progress advance() {
    const Progress progress = send.awaits_commit ? Progress::kStalled : messages.advance();
    if (!send.awaits_commit) return progress;
    const unsigned forks = os::fork_count;
    broke_off = !caller.may_go_on();
    if (os::fork_count != forks)
      return send.finish(), Progress::kMoved;  // only in the child's memory
    broke_off ? messages.abandon(send, kInterrupted) : messages.commit(send);
    return Progress::kMoved;
  }
  void arm() { messages.arm(); }
  Nanos supervise(Nanos now) { return messages.supervise(now); }
};

// While a thread runs signal handlers it drives nothing, so the service thread must not wait for
// it.
class Driving final : public Caller {
 public:
  Driving(Engine& engine, Caller& caller) : engine_(engine), caller_(caller) { ++engine.drivers; }
  ~Driving() { engine_.drivers -= counts_; }

  void step_aside() override { caller_.step_aside(); }
  bool check(Nanos waited) override {
    --engine_.drivers, counts_ = false;
    const bool goes_on = caller_.check(waited);
    ++engine_.drivers, counts_ = true;
    return goes_on;
  }

 private:
  Engine& engine_;
  Caller& caller_;
  bool counts_ = true;
};

// No engine may keep a request that an exception is about to destroy.
template <class Step, class Abandon>
auto or_else(Step step, Abandon abandon) try {
  return step();
} catch (const std::exception& error) {
  abandon(error.what());
  throw;
}

}  // namespace

Nanos warn_after = 60 * kSecond;

Communicator::Communicator(std::shared_ptr<World> world, std::uint64_t id, std::vector<int> ranks,
                           std::shared_ptr<const Planner> planner, Nanos limit)
    : timeout(limit), world_(std::move(world)), planner_(std::move(planner)) {
  ControlPlane& control = world_->control();
  {
    std::lock_guard lock(control.mutex);
    membership_ = std::make_shared<Membership>(control.health(id), ranks, control.rank());
    control.set_members(*membership_->health, std::move(ranks));
  }
  try {
    collectives_ = std::make_shared<Collectives>(world_->channels(), membership_, planner_->needs,
                                                 world_->has_no_group());
  } catch (const std::exception& error) {
    std::lock_guard lock(control.mutex);
    control.leave(*membership_->health, error.what(), false);
    throw;
  }
  world_->add_group();
}

COTERIE_HOT void Communicator::leave(Nanos waited, Kind kind, bool was_blocked) {
  Lock lock(journal::calls.lock);
  if (waited) membership_->call_stats[static_cast<int>(kind)].waited += waited;
  blocked_ &= !was_blocked;
  if (--users_ > 0 || !closed_.load(std::memory_order_relaxed) || is_inherited()) [[likely]]
    return;
  lock.unlock();
  release();
}

void Communicator::check_unblocked(Lock& lock, const Task& task) {
  if (!blocked_) [[likely]]
    return;
  lock.unlock();
  refuse(task.text() + ", refused as another thread was in a collective");
  throw Busy();
}

COTERIE_HOT bool Communicator::run(CollectiveRequest& request, Caller& caller) {
  Lock lock;
  Use use(*this, lock);
  check_unblocked(lock, request);
  use.blocks = blocked_ = true, use.kind = request.summary.kind;
  Collectives& engine = *collectives_;
  request.number = engine.issue();
  membership_->record(request, true);
  if (!engine.is_idle()) [[unlikely]] {
    request.start_clock(os::now());
    engine.submit(request);
    lock.unlock();
    const auto give_up = [&](const char* why) { abandon(request, why); };
    if (or_else([&] { return drive(request, caller, use.waited); }, give_up)) return true;
    return give_up(kInterrupted), false;
  }
  engine.begin_direct();
  lock.unlock();

  World& world = *world_;
  bool finished = true;
  Collectives::Direct direct(engine, request);
  if (request.is_large) caller.step_aside();
  Accounted<Collectives::Direct> driver{direct, *membership_, &engine, -1, use.waited};
  try {
    direct.start(world.patience().spin > 0);
    finished = coterie::wait(driver, request, world.control().doorbell(), world.patience(), caller);
    if (!finished && is_inherited()) return false;
    if (!finished) direct.give_up(kInterrupted);
  } catch (const std::exception& error) {
    if (!request.is_done()) direct.give_up(error.what());
  }
  engine.end_direct();
  if (!engine.is_idle()) [[unlikely]]
    world.control().doorbell().ring(engine.bell);
  hand_over(request, true);
  return finished;
}

void Communicator::start(CollectiveRequest& request) {
  const Nanos now = os::now();
  Lock lock;
  Use use(*this, lock);
  request.number = collectives_->issue();
  membership_->record(request, false);
  request.start_clock(now);
  collectives_->submit(request);
  lock.unlock();
  // A small call's first messages are worth sending before another thread has woken up.
  if (!request.is_large && collectives_->is_alone()) collectives_->advance();
  or_else([&] { hand_over(request, is_urgent(request)); },
          [&](const char* why) { abandon(request, why); });
}

bool Communicator::run(MessageRequest& request, Caller& caller) {
  Lock lock;
  Use use(*this, lock);
  use.kind = request.summary.kind;
  request.membership = membership_.get();
  membership_->record(request, true);
  lock.unlock();
  const bool commits = request.needs_commit;
  world_->messages().submit(request);
  if (request.is_done()) return hand_over(request, false), true;
  if (or_else([&] { return drive(request, caller, use.waited, commits ? &request : nullptr); },
              [&](const char*) { undo(request, nullptr); })) {
    return true;
  }
  return undo(request, nullptr), false;
}

void Communicator::poll(MessageRequest& probe) {
  Lock lock;
  Use use(*this, lock);
  probe.membership = membership_.get();
  membership_->record(probe, true);
  lock.unlock();
  Messages& messages = world_->messages();
  messages.submit(probe);
  const auto look = [&] {
    // Other ranks could send for ever what the probe doesn't ask for.
    for (int most = 256; most > 0 && !probe.is_done(); --most) {
      if (messages.advance() == Progress::kStalled) break;
    }
    if (!probe.is_done()) messages.supervise(os::now());
  };
  or_else(look, [&](const char*) { messages.cancel(probe); });
  // A program that polls in a loop must not keep the core from the rank that it waits for.
  if (messages.cancel(probe) && !world_->patience().spin) os::yield();
  hand_over(probe, false);
}

bool Communicator::start(MessageRequest& request, Caller& caller) {
  Lock lock;
  Use use(*this, lock);
  request.membership = membership_.get();
  membership_->record(request, false);
  lock.unlock();
  const bool sends = request.action() == Action::kSend;
  request.needs_commit =
      sends && request.summary.peer == membership_->member && !request.is_synchronous;
  Messages& messages = world_->messages();
  messages.submit(request);
  // These two may have copied a message of any size.
  if ((!sends || request.awaits_commit) && !caller.may_go_on()) {
    return undo(request, nullptr), false;
  }
  if (request.awaits_commit) messages.commit(request);
  or_else([&] { hand_over(request, !request.is_done() && is_urgent(request)); },
          [&](const char*) { undo(request, nullptr); });
  return true;
}

// A small call can wait out a nap of the service thread's. A large one should overlap with the
// program's work from its start, if there is any such work.
bool Communicator::is_urgent(const Task& task) {
  if (!task.is_large) return false;
  const Nanos now = os::now(), before = world_->large_call_began.exchange(now);
  if (before && now - before > kAtOnce) world_->waits_at_once = false;
  return !world_->waits_at_once;
}

bool Communicator::wait(Task& task, Caller& caller) {
  Use use(*this);
  if (!use) {
    // Closing is about to end it, if it has not.
    while (!task.is_done() && !is_inherited()) caller.step_aside(), os::yield();
    return true;
  }
  use.kind = task.summary.kind;
  if (const Nanos began = task.is_large ? world_->large_call_began.exchange(0) : 0) {
    world_->waits_at_once = os::now() - began < kAtOnce;
  }
  if (task.is_done()) return hand_over(task, false), true;
  return drive(task, caller, use.waited);
}

bool Communicator::drive(Task& task, Caller& caller, Nanos& waited, Message* committed) {
  World& world = *world_;
  const bool is_collective = task.action() == Action::kCollective;
  Engine& engine = task.engine     ? *task.engine
                   : is_collective ? static_cast<Engine&>(*collectives_)
                                   : world.messages();
  const journal::Wait blocked(task, membership_->heading);
  const auto wait_on = [&]<class Base>(Base& base) {
    Accounted<Base> driver{base, *membership_, is_collective ? collectives_.get() : nullptr,
                           task.summary.peer, waited};
    Driving driving(engine, caller);
    return coterie::wait(driver, task, world.control().doorbell(), world.patience(), driving);
  };
  if (task.is_large) caller.step_aside();
  bool finished;
  if (committed) {
    Committing committing{world.messages(), *committed, caller};
    finished = wait_on(committing) && !committing.broke_off;
  } else {
    finished = wait_on(engine);
  }
  if (!is_inherited()) hand_over(task, !finished || task.engine);
  return finished;
}

void Communicator::hurry(const Task& task) {
  if (const Use use(*this); use && !task.is_done()) hand_over(task, true);
}

void Communicator::advance(const Task& task) {
  const Use use(*this);
  if (!use) return;
  Engine& engine = task.action() == Action::kCollective ? static_cast<Engine&>(*collectives_)
                                                        : world_->messages();
  if (engine.drivers > 0) return;
  bool moved = false;
  for (int most = task.is_large ? 1 : 8; most > 0 && !task.is_done(); --most) {
    if (engine.advance() == Progress::kStalled) break;
    moved = true;
  }
  if (moved) hand_over(task, false);
}

// Leaves to the service thread whatever is still to do in the task's engine.
COTERIE_HOT void Communicator::hand_over(const Task& task, bool urgent) {
  World& world = *world_;
  if (task.engine) {
    if (!task.engine->is_idle()) world.engage(task.engine, urgent);
    return;
  }
  if (task.action() == Action::kCollective) {
    if (!collectives_->is_idle()) world.engage(collectives_, urgent);
    if (!collectives_->is_multiplexed()) return;
    urgent = false;
  }
  if (!world.messages().is_idle()) world.engage_messages(urgent);
}

std::optional<std::vector<Blame>> Communicator::overdue_warning(const Task& task,
                                                                WaitWarning& warning,
                                                                Nanos waited) {
  const Use use(*this);
  if (!use || !warning.is_due(task, waited)) return {};
  const bool asks = task.action() == Action::kCollective;
  if (!warning.asked) {
    warning.asked = os::now();
    if (asks) collectives_->call_roll(warning.asked);
  }
  if (waited < warn_after || os::now() < warning.asked + 2 * kTick) return {};
  warning.warned = true;
  std::vector<Blame> blames;
  if (asks) blames = collectives_->absentees(task, warning.asked);
  const int awaited = asks ? collectives_->awaited() : task.summary.peer;
  if (blames.empty() && awaited >= 0) blames = {{membership_->ranks[awaited], Cause::kSlow}};
  return blames;
}

void Communicator::abandon(Collective& task, const std::string& why) {
  if (const Use use(*this); use) {
    collectives_->abandon(task, why);
    hand_over(task, true);
  }
  while (!task.is_done() && !is_inherited()) os::yield();  // as in `wait`
}

void Communicator::limit(Message& message, Nanos time) {
  if (const Use use(*this); use) world_->messages().limit(message, time);
}

bool Communicator::cancel(Message& message) {
  const Use use(*this);
  return use && world_->messages().cancel(message);
}

bool Communicator::withdraw(Message& message, const std::byte* moved) {
  // A closed group has ended its tasks, and has no later receive.
  const Use use(*this);
  return use && undo(message, moved);
}

bool Communicator::undo(Message& message, const std::byte* moved) {
  if (is_inherited() || (message.is_done() && message.cancelled)) return true;
  Messages& messages = world_->messages();
  if (!message.is_done()) messages.abandon(message, kInterrupted);  // It may succeed first.
  if (message.action() != Action::kSend)
    messages.put_back(message, moved ? moved : message.received());
  hand_over(message, true);
  return message.cancelled = message.action() != Action::kSend || message.failure;
}

void Communicator::begin_rounds(Task& whole, bool blocks) {
  const Nanos now = os::now();
  Lock lock;
  Use use(*this, lock);
  if (blocks) check_unblocked(lock, whole), blocked_ = true;
  whole.number = collectives_->issue();
  membership_->record(whole, blocks);
  whole.mark.blocks = blocks;
  whole.start_clock(now);
  collectives_->hold(whole.number);
}

void Communicator::start_round(const Task& whole, CollectiveRequest& round) {
  round.number = whole.number;
  round.signature = whole.signature, round.flags = 0;
  round.summary.kind = whole.summary.kind, round.words = whole.words;
  round.timeout = whole.timeout, round.deadline = whole.deadline;
  round.mark.blocks = whole.mark.blocks;
  Lock lock;
  Use use(*this, lock);
  collectives_->submit(round);
  lock.unlock();
  if (collectives_->drivers > 0) world_->control().doorbell().ring(collectives_->bell);
  if (!whole.mark.blocks) hand_over(round, true);
}

void Communicator::end_rounds(Task& whole, const std::string& failure) {
  Use use(*this);
  use.blocks = whole.mark.blocks;
  if (use && !failure.empty()) collectives_->abandon(whole, failure);
  whole.mark.close(failure.empty() ? journal::State::kDone : journal::State::kFailed);
  if (!use) return;
  collectives_->let_go(whole.number, failure.empty());
  hand_over(whole, true);
}

void Communicator::refuse(const std::string& text) {
  const Use use(*this);
  if (!use) return;
  Lock issuing(journal::calls.lock);
  const std::uint64_t call = collectives_->issue();
  issuing.unlock();
  std::lock_guard lock(world_->control().mutex);
  world_->control().refuse(*membership_->health, call, text);
}

void Communicator::break_off(std::uint64_t call, const std::string& during,
                             const std::string& why) {
  const Use use(*this);
  if (!use) return;
  ControlPlane& control = world_->control();
  std::lock_guard lock(control.mutex);
  control.fail(*membership_->health,
               {Failure::Kind::kLost, call, {{control.rank(), Cause::kGaveUp, why}}, during});
}

void Communicator::start_counting() {
  Lock lock(journal::calls.lock);
  membership_->call_stats = {};
  for (std::atomic<Nanos>& time : membership_->waited) time = 0;
}

std::vector<int> Communicator::lost() {
  std::vector<int> members;
  const Use use(*this);
  if (!use) return members;
  ControlPlane& control = world_->control();
  const GroupHealth& health = *membership_->health;
  std::lock_guard lock(control.mutex);
  for (int member = 0; member < membership_->size(); ++member) {
    const int rank = membership_->ranks[member];
    const auto end = absence(control, health, rank);
    if ((end && is_death(*end)) || health.missed.contains(rank)) members.push_back(member);
  }
  return members;
}

}  // namespace coterie
