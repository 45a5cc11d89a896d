#include "python/group.hpp"

#include <nanobind/stl/vector.h>

#include <cmath>

#include "python/pending.hpp"
#include "python/signals.hpp"

namespace coterie {
namespace {

[[noreturn]] void raise(nb::handle error) {
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

bool is_collective(const Task& task) { return task.recipe().action == Recipe::Action::kCollective; }

bool is_large(const Task& task) {
  const Part& part = task.parts[0];
  return std::max(part.in_size, part.out_size) >= kLargeCall || task.parts.size() > 1 ||
         !part.scattered.empty();
}

// Drives the message engine for a blocking send, and commits the send with the GIL held. No signal
// can then come between its delivery and its return, but for an instant.
struct Committing {
  Messages& messages;
  const Membership& membership;
  Task& task;
  Gil& gil;
  const std::uint32_t bell = messages.bell;
  const std::atomic<std::uint64_t>& moves = messages.moves;

  Progress advance() {
    const Progress progress = task.awaits_commit ? Progress::kStalled : messages.advance();
    if (!task.awaits_commit) return progress;
    gil.take();
    heed_signals();
    messages.commit(membership, task);
    return Progress::kMoved;
  }
  void arm() { messages.arm(); }
  Nanos supervise(Nanos now) { return messages.supervise(now); }
};

// Gives `wait` what it needs beyond an engine: the account of who was waited for, and how long.
template <class Base>
struct Accounted {
  Base& base;
  Membership& membership;
  const Collectives* collectives;  // null for a message
  int member;
  Nanos waited = 0;
  const std::uint32_t bell = base.bell;
  const std::atomic<std::uint64_t>& moves = base.moves;

  Progress advance() { return base.advance(); }
  void arm() { base.arm(); }
  Nanos supervise(Nanos now) { return base.supervise(now); }
  int awaited() const { return collectives ? collectives->awaited() : member; }
  void charge(int to, Nanos time) {
    waited += time;
    if (to >= 0) membership.waited[to].fetch_add(time, std::memory_order_relaxed);
  }
};

}  // namespace

nb::list to_python(const std::vector<Blame>& blames) {
  nb::list list;
  for (const Blame& blame : blames) {
    list.append(nb::make_tuple(blame.rank, static_cast<int>(blame.cause), decode(blame.text)));
  }
  return list;
}

Nanos warn_after = 60 * kSecond;

Nanos parse_timeout(PyObject* object) {
  const double seconds = PyBool_Check(object) ? -1 : PyFloat_AsDouble(object);
  if (PyBool_Check(object) || (seconds == -1 && PyErr_Occurred())) {
    PyErr_Clear();
    PyErr_Format(PyExc_TypeError, "timeout must be a number of seconds, not %R", object);
    throw nb::python_error();
  }
  if (!(seconds >= 0)) {
    PyErr_Format(PyExc_ValueError, "timeout must be zero or more seconds, not %R", object);
    throw nb::python_error();
  }
  return seconds * kSecond >= static_cast<double>(kNever) ? kNever
                                                          : std::llround(seconds * kSecond);
}

bool WaitWarning::is_due(const Task& task, Nanos waited) const {
  // Early, so that the other ranks have time to say where they stand.
  return task.timeout != kNever && waited >= warn_after - 5 * kTick && !warned;
}

class Group::Waiter final : public Caller {
 public:
  Waiter(Group& group, nb::handle self, const Task& task, Request* unheld, Nanos patience = kNever)
      : group_(group), self_(self), task_(task), unheld_(unheld), patience_(patience) {}

  void step_aside() override { hold(), gil.drop(); }

  bool check(Nanos waited) override {
    hold();
    const bool warns = warning_.is_due(task_, waited);
    // Only the main thread runs signal handlers. Another need not stall while the GIL is held.
    if (warns || is_main_thread()) {
      gil.take();
      if (PyErr_CheckSignals() < 0) return false;
      if (warns) group_.warn(self_, task_, warning_, waited);
    }
    gil.drop();
    return waited < patience_;
  }

  Gil gil;

 private:
  // Before the first time that other Python code can run.
  void hold() {
    if (unheld_) std::exchange(unheld_, nullptr)->hold();
  }

  Group& group_;
  const nb::handle self_;
  const Task& task_;
  Request* unheld_;
  const Nanos patience_;
  WaitWarning warning_;
};

Group::Group(std::shared_ptr<World> world, std::uint64_t id, std::vector<int> ranks,
             Channel::Capacity capacity)
    : world_(std::move(world)) {
  ControlPlane& control = world_->control();
  {
    std::lock_guard lock(control.mutex);
    membership_ = std::make_shared<Membership>(control.health(id), ranks, control.rank());
    membership_->health->members = std::move(ranks);
  }
  try {
    collectives_ = std::make_shared<Collectives>(control, membership_, capacity);
  } catch (const std::exception& error) {
    std::lock_guard lock(control.mutex);
    control.leave(*membership_->health, error.what(), false);
    throw;
  }
  world_->add_group();
}

void Group::raise_closed(nb::handle self) const {
  raise(self.attr("_closed_error")(is_inherited()));
}

void Group::raise_for(nb::handle self, SharedFailure failure) const {
  if (!failure) [[likely]]
    return;
  const std::uint64_t number = std::max(failure->call + 1, uncounted_) - uncounted_;  // from 1
  raise(self.attr("_error")(
      static_cast<int>(failure->kind), failure->call == kNoCall ? nb::none() : nb::cast(number),
      to_python(failure->blames), decode(failure->during), failure->timeout * 1e-9));
}

void Group::refuse(const std::string& text) {
  if (closed_) return;
  std::lock_guard lock(world_->control().mutex);
  world_->control().refuse(*membership_->health, collectives_->issue(), text);
}

void Group::break_off(std::uint64_t call, const std::string& during, const std::string& why) {
  if (closed_ || is_inherited()) return;
  ControlPlane& control = world_->control();
  std::lock_guard lock(control.mutex);
  control.fail(*membership_->health,
               {Failure::Kind::kLost, call, {{control.rank(), Cause::kGaveUp, why}}, during});
}

[[gnu::always_inline]] inline void Group::bind(Request& request, Task& task, Nanos limit) {
  const bool collective = request.first.native->action == Recipe::Action::kCollective;
  try {
    request.bind(task);
  } catch (const nb::python_error&) {
    if (collective) refuse(request.first.native->text + ", which ran out of memory");
    throw;
  }
  task.timeout = limit;
  if (collective) task.call = collectives_->issue();
  Membership::CallStats& stats = membership_->call_stats[task.recipe().stats];
  ++stats.calls;
  for (const Part& part : task.parts) {
    // A second part with these flags carries a copy of Python's numbers, and is no more input.
    if (part.recipe->number_flags && &part != &task.parts.front()) continue;
    stats.bytes += part.in_size;
    for (const Extent& block : part.scattered) stats.bytes += block.size;
  }
}

nb::object Group::run(nb::handle self, Request& request, Nanos limit, bool async) {
  check_open(self);
  if (request.first.native->action != Recipe::Action::kCollective) {
    return async ? start_message(self, request, limit) : run_message(self, request, limit);
  }
  if (async) return start_collective(self, request, limit);
  if (blocked_) [[unlikely]] {
    refuse(request.first.native->text + ", refused as another thread was in a collective");
    raise(self.attr("_busy_error")());
  }
  if (!collectives_->is_idle()) [[unlikely]]
    return run_queued(self, request, limit);
  direct_.done.store(false, std::memory_order_relaxed);
  direct_.deadline = direct_.noticed_late = 0;
  bind(request, direct_, limit);
  membership_->record(direct_, true);
  run_direct(self, request);
  return request.result(self, direct_, true);
}

std::shared_ptr<Task> Group::make_task(Request& request, Nanos limit, bool blocks) {
  if (!blocks) request.hold();
  auto task = std::make_shared<Task>();
  bind(request, *task, limit);
  membership_->record(*task, blocks);
  return task;
}

nb::object Group::start_collective(nb::handle self, Request& request, Nanos limit) {
  const auto task = make_task(request, limit, false);
  const nb::object pending = nb::cast(Pending{nb::borrow(self), std::move(request), task});
  collectives_->submit(task);
  // A small call's first messages are worth sending before another thread has woken up.
  if (!is_large(*task) && collectives_->is_alone()) collectives_->advance();
  hand_over(*world_, *task);
  try {
    nb::object work = self.attr("_track")(pending);
    heed_signals();
    return work;
  } catch (const std::exception&) {
    collectives_->abandon(*task, kInterrupted);
    throw;
  }
}

nb::object Group::start_message(nb::handle self, Request& request, Nanos limit) {
  const auto task = make_task(request, limit, false);
  const nb::object pending = nb::cast(Pending{nb::borrow(self), std::move(request), task});
  nb::object work;
  try {
    // First, since a send can't be taken back once it has left.
    work = self.attr("_track")(pending);
    heed_signals();
    check_open(self);
  } catch (const std::exception&) {
    task->cancelled = true;
    task->finish();
    throw;
  }
  const std::shared_ptr<World> world = world_;
  const bool sends = task->recipe().action == Recipe::Action::kSend;
  task->needs_commit = sends && task->recipe().member == membership_->member;
  world->messages().submit(membership_, task);
  try {
    // These two may have copied a message of any size.
    if (!sends || task->awaits_commit) heed_signals();
  } catch (const std::exception&) {
    withdraw(nb::cast<Pending&>(pending).request, *task);
    throw;
  }
  if (task->awaits_commit) world->messages().commit(*membership_, *task);
  hand_over(*world, *task);
  return work;
}

nb::object Group::run_message(nb::handle self, Request& request, Nanos limit) {
  const bool sends = request.first.native->action == Recipe::Action::kSend;
  if (sends) heed_signals(), check_open(self);
  const auto task = make_task(request, limit, true);
  const bool interruptible = is_main_thread();
  task->needs_commit = sends && interruptible;
  world_->messages().submit(membership_, task);
  try {
    await(self, *task, kNever, sends && interruptible, &request);
    raise_for(self, task->failure);
    nb::object result = request.result(self, *task, false);
    if (!sends) heed_signals();
    const Part& part = task->parts[0];
    if (interruptible && std::max(part.in_size, part.size) >= kLargeCall) {
      destroy_after_return(std::move(request));
    }
    return result;
  } catch (const std::exception& error) {
    // A message that can't be unpickled is used up, or it would block those behind it for ever.
    const auto undo = [&] { withdraw(request, *task); };
    task->is_done() ? if_interrupted(error, undo) : undo();
    throw;
  }
}

bool Group::withdraw(const Request& request, Task& task) {
  // A closed group has ended its tasks, and has no later receive.
  if (closed_ || is_inherited()) return false;
  if (task.is_done() && task.cancelled) return true;
  Messages& messages = world_->messages();
  if (!task.is_done()) messages.abandon(task, kInterrupted);
  hand_over(*world_, task);
  if (task.recipe().action != Recipe::Action::kSend) {
    messages.put_back(*membership_, task, request.first.received(task.parts[0]));
  } else if (!task.failure) {
    return false;
  }
  return task.cancelled = true;
}

void Group::hand_over(World& world, const Task& task) {
  if (task.engine) {
    if (!task.engine->is_idle()) world.engage(task.engine);
  } else if (is_collective(task)) {
    if (!collectives_->is_idle()) world.engage(collectives_);
  } else if (!world.messages().is_idle()) {
    world.engage_messages();
  }
}

void Group::run_direct(nb::handle self, Request& request) {
  blocked_ = true;
  bool finished = false;
  {
    Waiter waiter(*this, self, direct_, &request);
    Collectives::Direct direct(*collectives_, direct_);
    if (is_large(direct_)) waiter.step_aside();
    Accounted<Collectives::Direct> driver{direct, *membership_, collectives_.get()};
    try {
      direct.start(world_->patience().spin > 0);
      finished = wait(driver, direct_, world_->control().doorbell(), world_->patience(), waiter);
      if (!finished) direct.give_up(kInterrupted);
    } catch (const std::exception& error) {
      direct.give_up(error.what());
      finished = true;
    }
    waiter.gil.take();
    membership_->call_stats[direct_.recipe().stats].waited += driver.waited;
  }
  blocked_ = false;
  if (!collectives_->is_idle()) [[unlikely]] {
    world_->control().doorbell().ring(collectives_->bell);
    hand_over(*world_, direct_);
  }
  if (finished && !direct_.failure && !closed_) [[likely]]
    return;

  const SharedFailure failure = direct_.failure;
  if (!finished || failure) direct_.parts[0].own.reset();
  if (closed_) release();
  if (!finished) throw Interruption();
  raise_for(self, failure);
}

nb::object Group::run_queued(nb::handle self, Request& request, Nanos limit) {
  const std::shared_ptr<World> world = world_;
  const auto task = make_task(request, limit, true);
  collectives_->submit(task);
  blocked_ = true;
  try {
    await(self, *task, kNever, false, &request);
  } catch (const std::exception&) {
    blocked_ = false;
    collectives_->abandon(*task, kInterrupted);
    hand_over(*world, *task);
    throw;
  }
  blocked_ = false;
  raise_for(self, task->failure);
  return request.result(self, *task, false);
}

bool Group::await(nb::handle self, Task& task, Nanos patience, bool commits, Request* unheld) {
  if (is_inherited()) raise_closed(self);
  const std::shared_ptr<World> world = world_;
  if (!world) return true;  // closing has ended every task
  const bool collective = is_collective(task);
  bool finished = task.is_done();
  if (!finished) {
    Engine& engine = task.engine  ? *task.engine
                     : collective ? static_cast<Engine&>(*collectives_)
                                  : world->messages();
    const journal::Wait blocked(task.mark, membership_->heading, task.recipe(), task.call);
    Waiter waiter(*this, self, task, unheld, patience);
    const auto drive = [&]<class Base>(Base& base) {
      Accounted<Base> driver{base, *membership_, collective ? collectives_.get() : nullptr,
                             task.recipe().member};
      finished = wait(driver, task, world->control().doorbell(), world->patience(), waiter);
      return driver.waited;
    };
    Nanos waited;
    {
      struct Driving {
        Engine& engine;
        ~Driving() { --engine.drivers; }
      } driving{(++engine.drivers, engine)};
      if (is_large(task)) waiter.step_aside();
      Committing committing{world->messages(), *membership_, task, waiter.gil};
      waited = commits ? drive(committing) : drive(engine);
    }
    hand_over(*world, task);  // first, since the GIL may be long in coming
    waiter.gil.take();
    membership_->call_stats[task.recipe().stats].waited += waited;
  } else {
    hand_over(*world, task);
  }
  if (!finished && PyErr_Occurred()) throw Interruption();
  return finished;
}

bool Group::warn(nb::handle self, const Task& task, WaitWarning& warning, Nanos waited) {
  if (closed_ || is_inherited() || !warning.is_due(task, waited)) return task.timeout != kNever;
  const bool asks = is_collective(task);
  if (!warning.asked) {
    warning.asked = os::now();
    if (asks) collectives_->call_roll(warning.asked);
  }
  if (waited < warn_after || os::now() < warning.asked + 2 * kTick) return true;
  warning.warned = true;
  std::vector<Blame> blames;
  if (asks) blames = collectives_->absentees(task, warning.asked);
  const int awaited = asks ? collectives_->awaited() : task.recipe().member;
  if (blames.empty() && awaited >= 0) blames = {{membership_->ranks[awaited], Cause::kSlow}};
  try {
    self.attr("_warn")(decode(task.recipe().text), waited * 1e-9, to_python(blames));
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(self);
  }
  return true;
}

bool Group::cancel(Task& task) {
  return !closed_ && !is_inherited() && !is_collective(task) && world_->messages().cancel(task);
}

void Group::start_counting() {
  uncounted_ = membership_->health->issued;
  membership_->call_stats = {};
  for (std::atomic<Nanos>& time : membership_->waited) time = 0;
}

std::vector<int> Group::lost() {
  std::vector<int> members;
  if (closed_ || is_inherited()) return members;
  ControlPlane& control = world_->control();
  std::lock_guard lock(control.mutex);
  for (int member = 0; member < membership_->size(); ++member) {
    const int rank = membership_->ranks[member];
    const auto end = absence(control, *membership_->health, rank);
    if ((end && is_death(*end)) || membership_->health->missed.contains(rank))
      members.push_back(member);
  }
  return members;
}

}  // namespace coterie
