// The native base of coterie.Group. Its methods are called with the GIL, which guards its fields.
#pragma once

#include "engine/collectives.hpp"
#include "engine/deliveries.hpp"
#include "python/cache.hpp"

namespace coterie {

// A call this large lets go of the GIL before it starts.
constexpr std::size_t kLargeCall = 128 << 10;
// How long a close lets stalled calls be. The other ranks must hear of it within a second.
constexpr Nanos kGrace = 700 * kMillisecond, kGraceAfterError = 100 * kMillisecond;

constexpr char kInterrupted[] = "it was interrupted";

// What a wait remembers, in order to log one warning when it grows long.
struct WaitWarning {
  Nanos asked = 0;
  bool warned = false;

  bool is_due(const Task& task, Nanos waited) const;
};

class Group {
 public:
  Group(std::shared_ptr<World> world, std::uint64_t id, std::vector<int> ranks,
        Channel::Capacity capacity);
  ~Group();

  // `self` is the Python object, whose class has the words for errors.
  // Raises if the group is closed or inherited.
  void check_open(nb::handle self) const {
    if (closed_ || is_inherited()) [[unlikely]]
      raise_closed(self);
  }
  bool is_inherited() const { return born_ != os::fork_count; }
  bool is_closed() const { return closed_; }

  nb::object run(nb::handle self, Request& request, Nanos timeout, bool async);
  // Uses up a sequence number for a collective that can't be made.
  void refuse(const std::string& text);
  // Fails the collectives from number `call` on, on all ranks, since this one is out of step.
  void break_off(std::uint64_t call, const std::string& during, const std::string& why);
  std::uint64_t next_call() const { return collectives_->next_call(); }

  // Drives a queued task to its end. Returns false after `patience`, and throws for a signal.
  // It `commits` a send that needs that.
  bool await(nb::handle self, Task& task, Nanos patience, bool commits = false,
             Request* unheld = nullptr);
  // For each tick of a wait: logs in due time whom the task waits for. False if it has no deadline.
  bool warn(nb::handle self, const Task& task, WaitWarning& warning, Nanos waited);
  // Leaves to the service thread whatever is still to do in the task's engine.
  void hand_over(World& world, const Task& task);
  bool cancel(Task& task);
  // Undoes a send, receive or probe. Returns false for a send that has left.
  bool withdraw(const Request& request, Task& task);
  // Raises a failure, if there is one.
  void raise_for(nb::handle self, SharedFailure failure) const;

  void start_counting();
  void abort(const std::string& reason);
  // These wait until the other hosts have the messages that were sent in this world: `close` only
  // for its last group, and only for a while. See `Deliveries` for the rest.
  Undelivered deliver(bool is_failing);
  Undelivered close(const std::string& error);
  std::vector<int> lost();

  const std::shared_ptr<World>& world() const { return world_; }
  Membership& membership() { return *membership_; }
  const std::shared_ptr<Membership>& shared_membership() const { return membership_; }
  RecipeCache cache;
  Nanos timeout = kNever;
  // Collectives whose `await` was cancelled, and whose results nobody has asked for since.
  int unclaimed = 0;

 private:
  class Waiter;
  friend class Turn;  // a call of several rounds

  [[noreturn]] void raise_closed(nb::handle self) const;
  void bind(Request& request, Task& task, Nanos limit);
  void run_direct(nb::handle self, Request& request);
  std::shared_ptr<Task> make_task(Request& request, Nanos limit, bool blocks);
  [[gnu::noinline]] nb::object run_queued(nb::handle self, Request& request, Nanos limit);
  [[gnu::noinline]] nb::object run_message(nb::handle self, Request& request, Nanos limit);
  [[gnu::noinline]] nb::object start_collective(nb::handle self, Request& request, Nanos limit);
  [[gnu::noinline]] nb::object start_message(nb::handle self, Request& request, Nanos limit);
  void end_one_sided(World& world);
  void release();

  const unsigned born_ = os::fork_count;
  std::shared_ptr<World> world_;  // until the group is closed and its last direct call is over
  std::shared_ptr<Membership> membership_;
  std::shared_ptr<Collectives> collectives_;
  Task direct_;
  std::uint64_t uncounted_ = 0;  // calls that were part of start-up
  bool blocked_ = false;         // a thread is in a blocking collective
  bool closing_ = false, closed_ = false;
};

// Waits for the `Deliveries`. Returns those that failed.
std::vector<Undelivered> finish_deliveries();

nb::object to_python(const Undelivered& left);
// Each as (rank, cause, text).
nb::list to_python(const std::vector<Blame>& blames);

// A wait with a deadline is logged once it has lasted this long.
extern Nanos warn_after;

// Seconds as a Python caller gives them. Raises TypeError or ValueError.
Nanos parse_timeout(PyObject* seconds);

}  // namespace coterie
