// The native base of coterie.Group. Its methods are called with the GIL, which guards its fields.
#pragma once

#include "engine/collectives.hpp"
#include "engine/world.hpp"
#include "python/cache.hpp"

namespace coterie {

// A call this large lets go of the GIL before it starts.
constexpr std::size_t kLargeCall = 128 << 10;
// How long a close lets stalled calls be. The other ranks must hear of it within a second.
constexpr Nanos kGrace = 700 * kMillisecond, kGraceAfterError = 100 * kMillisecond;

// What a wait remembers, in order to log one warning when it grows long.
struct Vigil {
  Nanos asked = 0;
  bool warned = false;

  bool is_due(const Task& task, Nanos waited) const;
};

class Group {
 public:
  Group(std::shared_ptr<World> world, std::uint64_t id, std::vector<int> ranks,
        Lane::Capacity capacity);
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

  // Drives a queued task to its end. Returns false after `patience`, and throws for a signal.
  bool await(nb::handle self, Task& task, Nanos patience);
  // For each tick of a wait: logs in due time whom the task waits for. False if it has no deadline.
  bool warn(nb::handle self, const Task& task, Vigil& vigil, Nanos waited);
  // Leaves to the service thread whatever is still to do in the task's engine.
  void hand_over(World& world, const Task& task);
  bool cancel(Task& task);
  // Raises a failure, if there is one.
  void raise_for(nb::handle self, SharedFailure failure) const;

  void start_counting();
  void abort(const std::string& reason);
  void close(const std::string& error, bool heeds_signals);
  std::vector<int> lost();

  const std::shared_ptr<World>& world() const { return world_; }
  Roster& roster() { return *roster_; }
  const std::shared_ptr<Roster>& shared_roster() const { return roster_; }
  RecipeCache cache;
  Nanos timeout = kNever;

 private:
  class Waiter;
  friend class Turn;  // a call of several rounds

  [[noreturn]] void raise_closed(nb::handle self) const;
  void bind(Request& request, Task& task, Nanos limit);
  void run_direct(nb::handle self);
  void run_queued(nb::handle self, Task& task);
  void submit(const std::shared_ptr<Task>& task);
  void end_one_sided(World& world);
  void release();

  const unsigned born_ = os::fork_count;
  std::shared_ptr<World> world_;  // until the group is closed and its last direct call is over
  std::shared_ptr<Roster> roster_;
  std::shared_ptr<Collectives> collectives_;
  Task direct_;
  std::uint64_t uncounted_ = 0;  // calls that were part of start-up
  bool blocked_ = false;         // a thread is in a blocking collective
  bool closing_ = false, closed_ = false;
};

// A call made with async_op=True. It keeps the call's arrays alive, and must outlive the call.
struct Pending {
  nb::object owner;
  Request request;
  std::shared_ptr<Task> task;
  nb::object recipe = request.first.recipe;  // the task's, after the request has been used up

  Pending(nb::object group, Request call, std::shared_ptr<Task> running)
      : owner(std::move(group)), request(std::move(call)), task(std::move(running)) {}
  Pending(Pending&&) = default;
  // If it doesn't, as when the interpreter is torn down, the arrays are leaked rather than freed.
  ~Pending() {
    if (task && !task->is_done()) new Request(std::move(request));
  }
};

// Each as (rank, cause, text).
nb::list to_python(const std::vector<Blame>& blames);

// A wait with a deadline is logged once it has lasted this long.
extern Nanos warn_after;

// Seconds as a Python caller gives them. Raises TypeError or ValueError.
Nanos parse_timeout(PyObject* seconds);

}  // namespace coterie
