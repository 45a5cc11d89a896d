// A group as the core has it. Every call comes in here, from Python or through the C interface, and
// from any thread.
#pragma once

#include "communicator/collective_request.hpp"
#include "communicator/deliveries.hpp"
#include "communicator/message_request.hpp"

namespace coterie {

// How long a close lets stalled calls be. The other ranks must hear of it within a second.
constexpr Nanos kGrace = 700 * kMillisecond, kGraceAfterError = 100 * kMillisecond;

constexpr char kInterrupted[] = "it was interrupted";

// A wait with a deadline is logged once it has lasted this long.
extern Nanos warn_after;

// What a wait remembers, in order to log one warning when it grows long.
struct WaitWarning {
  Nanos asked = 0;
  bool warned = false;

  bool is_due(const Task& task, Nanos waited) const {
    // Early, so that the other ranks have time to say where they stand.
    return task.timeout != kNever && waited >= warn_after - 5 * kTick && !warned;
  }
};

class Communicator {
 public:
  // A call that throws one of these has not begun.
  struct Closed : std::runtime_error {
    Closed()
        : std::runtime_error(
              "the group is closed, or belongs to the process that forked this one") {}
  };
  // It has used up its place in the order, as one that is refused.
  struct Busy : std::runtime_error {
    Busy() : std::runtime_error("another thread is in a blocking collective of this group") {}
  };

  // `ranks` are the members' numbers in the world, and `id` is the same on all of them.
  Communicator(std::shared_ptr<World> world, std::uint64_t id, std::vector<int> ranks,
               std::shared_ptr<const Planner> planner, Nanos timeout);
  ~Communicator();

  const Planner& planner() const { return *planner_; }
  Membership& membership() const { return *membership_; }
  const std::shared_ptr<Membership>& shared_membership() const { return membership_; }
  // Null some time after it is closed.
  const std::shared_ptr<World>& world() const { return world_; }
  bool is_inherited() const { return born_ != os::fork_count; }
  bool is_closed() const { return closed_.load(std::memory_order_relaxed) || is_inherited(); }
  std::uint64_t next_call() const {
    return membership_->health->issued.load(std::memory_order_relaxed);
  }

  // A prepared request is done when these return. If the caller has broken off, they return false:
  // a message's call then has not happened, and a collective has failed its group.
  bool run(CollectiveRequest& request, Caller& caller);
  bool run(MessageRequest& request, Caller& caller);
  // Runs a probe on what has come so far. If it finds nothing, it is cancelled.
  void poll(MessageRequest& probe);
  // These return at once, and the service thread goes on with it. The second returns false, with
  // the request cancelled, if the caller has broken off.
  void start(CollectiveRequest& request);
  bool start(MessageRequest& request, Caller& caller);

  // The rest take one-sided calls too.

  // Drives a task to its end. Returns false if the caller breaks off, and the task then goes on.
  bool wait(Task& task, Caller& caller);
  // For a caller that will look for its end and not wait: has the service thread see to it now.
  void hurry(const Task& task);
  // Takes a few steps of a collective or a message, as far as they need no waiting.
  void advance(const Task& task);
  // For each tick of a wait. Gives, once and in due time, the ranks that the task waits for.
  std::optional<std::vector<Blame>> overdue_warning(const Task& task, WaitWarning& warning,
                                                    Nanos waited);
  // Fails a collective that is under way, and with it the group.
  void abandon(Collective& task, const std::string& why);
  // Gives a message that is under way this long from now.
  void limit(Message& message, Nanos timeout);
  // Ends a receive or probe that has matched nothing. Returns whether it did.
  bool cancel(Message& message);
  // Undoes a message's call, and returns false for a send that has left. `moved` is where the
  // caller has what a receive has got, if it has taken that over, or else null.
  bool withdraw(Message& message, const std::byte* moved);

  // A collective of several rounds holds one place in the order, from `begin_rounds` to
  // `end_rounds`. `whole` is never run: its rounds take its number, signature, words and deadline.
  void begin_rounds(Task& whole, bool blocks);
  void start_round(const Task& whole, CollectiveRequest& round);
  // Without a reason, it has succeeded.
  void end_rounds(Task& whole, const std::string& failure);

  // Uses up a sequence number for a collective that can't be made.
  void refuse(const std::string& text);
  // Fails the collectives from number `call` on, on all ranks, since this one is out of step.
  void break_off(std::uint64_t call, const std::string& during, const std::string& why);
  void abort(const std::string& reason);
  std::vector<int> lost();
  // Leaves the calls so far out of the statistics.
  void start_counting();

  // These wait until the other hosts have the messages that were sent in this world: `close` only
  // for its last group, and only for a while. See `Deliveries` for the rest.
  Undelivered deliver(bool is_failing, Caller& caller);
  Undelivered close(const std::string& error, Caller& caller);

  const Nanos timeout;

 private:
  class Use;

  void leave(Nanos waited, Kind kind, bool was_blocked);
  void release();
  void check_unblocked(std::unique_lock<os::BiasedLock>& lock, const Task& task);
  bool run_queued(CollectiveRequest& request, Caller& caller);
  bool drive(Task& task, Caller& caller, Nanos& waited, Message* committed = nullptr);
  bool is_urgent(const Task& task);
  void hand_over(const Task& task, bool urgent);
  bool undo(Message& message, const std::byte* moved);
  void end_one_sided();

  const unsigned born_ = os::fork_count;
  std::shared_ptr<World> world_;
  const std::shared_ptr<const Planner> planner_;
  std::shared_ptr<Membership> membership_;
  std::shared_ptr<Collectives> collectives_;

  // Guarded by the journal's lock.
  int users_ = 0;         // threads that need the world. The last after a close releases it.
  bool blocked_ = false;  // a thread is in a blocking collective
  bool closing_ = false;
  std::atomic<bool> closed_ = false;
};

// Keeps the world from being released, if it has not been.
class Communicator::Use {
 public:
  explicit Use(Communicator& group) : group_(group) {
    if (group.is_inherited()) return;
    std::lock_guard lock(journal::calls.lock);
    if (!group.closed_) enter();
  }
  // Throws Closed, or else leaves `lock` holding the journal's.
  COTERIE_HOT Use(Communicator& group, std::unique_lock<os::BiasedLock>& lock)
      : group_(group), lock_(&lock) {
    if (group.is_inherited()) throw Closed();
    lock = std::unique_lock(journal::calls.lock);
    if (group.closed_) throw Closed();
    enter();
  }
  Use(const Use&) = delete;
  COTERIE_HOT ~Use() {
    if (lock_ && lock_->owns_lock()) lock_->unlock();
    if (entered_) group_.leave(waited, kind, blocks);
  }
  explicit operator bool() const { return entered_; }

  // For when it ends.
  Nanos waited = 0;
  Kind kind = Kind::kOther;
  bool blocks = false;

 private:
  void enter() { ++group_.users_, entered_ = true; }

  Communicator& group_;
  std::unique_lock<os::BiasedLock>* lock_ = nullptr;
  bool entered_ = false;
};

}  // namespace coterie
