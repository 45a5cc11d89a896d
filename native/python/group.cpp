#include "python/group.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/arguments.hpp"
#include "python/keys.hpp"
#include "python/operands.hpp"
#include "python/signals.hpp"

namespace coterie {
namespace {

using Self = nb::pointer_and_handle<Group>;

[[noreturn]] void raise(nb::handle error) {
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

nb::object to_python(const Undelivered& left) {
  return nb::make_tuple(coterie::to_python(left.blames), left.timeout * 1e-9, left.is_failing,
                        left.goes_on);
}

// Runs a wait of the core's that a signal may cut short, and then raises what its handler did.
template <class Wait>
auto interruptibly(Wait wait) {
  PythonCaller caller;
  auto result = wait(caller);
  caller.resume();
  if (PyErr_Occurred()) throw Interruption();
  return result;
}

// A new world. Its first group takes it out.
struct Origin {
  std::shared_ptr<World> world;
};

struct Layout {
  std::vector<int> ranks;
  std::shared_ptr<const Planner> planner;
  Nanos timeout;
  journal::Heading heading;  // with the world's key
  std::shared_ptr<const std::string> description;
};

Origin open_world(int rank, const nb::bytes& key,
                  std::vector<std::tuple<std::string, int, bool, int>> table,
                  std::vector<int> listening, bool crowded, const verbs::Fabric& fabric) {
  std::vector<os::Fd> listeners;
  for (const int fd : listening) listeners.push_back(os::Fd::adopt(fd));
  std::vector<os::Address> addresses;
  for (auto& [host, port, is_trusted, node] : table)
    addresses.push_back({std::move(host), port, is_trusted, node});
  return {std::make_shared<World>(rank, key_from(key), std::move(addresses), std::move(listeners),
                                  crowded, fabric)};
}

void make_layout(Layout* self, std::vector<int> ranks, const BoundPlanner& planner,
                 nb::handle timeout, std::uint64_t world_key, std::uint64_t uncounted,
                 const nb::bytes& description) {
  new (self) Layout{std::move(ranks),
                    planner.planner,
                    parse_timeout(timeout.ptr()),
                    {world_key, uncounted},
                    std::make_shared<std::string>(description.c_str(), description.size())};
}

void make_group(Group* self, nb::handle source, const Layout& layout, std::uint64_t id) {
  const bool is_first = nb::isinstance<Origin>(source);
  const Group* const parent = is_first ? nullptr : &nb::cast<const Group&>(source);
  if (parent) parent->check_open(source);
  auto core = std::make_shared<Communicator>(
      parent ? parent->world() : std::move(nb::inst_ptr<Origin>(source)->world), id, layout.ranks,
      layout.planner, layout.timeout);
  core->membership().heading = {layout.heading.key ^ id, layout.heading.uncounted};
  journal::enrol(core->shared_membership(), layout.description);
  if (parent) {
    // A summons to the parent, or an eviction from it, must reach this group's calls.
    std::lock_guard lock(core->world()->control().mutex);
    core->membership().health->agreement.parent = parent->membership().health;
  }
  new (self) Group(std::move(core));
}

nb::tuple statistics(Group& group) {
  const Membership& membership = group.membership();
  std::unique_lock lock(journal::calls.lock);
  const auto call_stats = membership.call_stats;
  lock.unlock();
  nb::list calls, peers;
  for (const Membership::CallStats& stats : call_stats) {
    calls.append(nb::make_tuple(stats.calls, stats.bytes, stats.waited * 1e-9));
  }
  for (int member = 0; member < membership.size(); ++member) {
    const PeerTraffic &collectives = membership.collectives[member],
                      &messages = membership.messages[member];
    peers.append(nb::make_tuple(collectives.sent.get() + messages.sent.get(),
                                collectives.received.get() + messages.received.get(),
                                membership.waited[member] * 1e-9));
  }
  return nb::make_tuple(calls, peers);
}

nb::list finish_deliveries() {
  interruptibly([](Caller& caller) {
    const Nanos start = os::now();
    while (Deliveries::are_under_way() && caller.check(os::now() - start)) {
      Completions::sleep(Completions::count(), os::now() + 5 * kMillisecond);
    }
    return true;
  });
  nb::list failures;
  for (const Undelivered& left : Deliveries::take_failures()) failures.append(to_python(left));
  return failures;
}

}  // namespace

nb::list to_python(const std::vector<Blame>& blames) {
  nb::list list;
  for (const Blame& blame : blames) {
    list.append(nb::make_tuple(blame.rank, static_cast<int>(blame.cause), decode(blame.text)));
  }
  return list;
}

// A handler may fork. The child must then leave the call, which is its parent's.
bool PythonCaller::may_go_on() {
  resume();
  const unsigned forks = os::fork_count;
  if (PyErr_CheckSignals() < 0) return false;
  if (os::fork_count == forks) [[likely]]
    return true;
  const nb::object error = nb::module_::import_("coterie").attr("ClosedError")(
      "this process was forked during a call, which goes on in its parent",
      "used in a forked child");
  return PyErr_SetObject(error.type().ptr(), error.ptr()), false;
}

// Only the main thread runs signal handlers. Another need not stall while the GIL is held.
bool PythonCaller::check(Nanos) {
  if (is_main_thread() && !may_go_on()) return false;
  return gil_.drop(), true;
}

void Waiter::step_aside() {
  if (unheld_) std::exchange(unheld_, nullptr)->hold();
  PythonCaller::step_aside();
}

bool Waiter::check(Nanos waited) {
  if (unheld_) std::exchange(unheld_, nullptr)->hold();
  if (warning_.is_due(task_, waited)) {
    if (!may_go_on()) return false;
    try {
      group_.warn(self_, task_, warning_, waited);
    } catch (nb::python_error& error) {
      return error.restore(), false;
    }
  }
  return PythonCaller::check(waited) && waited < patience_;
}

Group::~Group() {
  if (core->is_closed()) return;
  const nb::error_scope unrelated;
  try {
    const Deliveries::UnderWay until_reported;
    if (const Undelivered left = close(""); !left.blames.empty()) {
      nb::module_::import_("coterie._runtime.delivery").attr("report")(to_python(left));
    }
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("closing a group that was dropped");
  }
}

Undelivered Group::close(const std::string& error) {
  return interruptibly([&](Caller& caller) { return core->close(error, caller); });
}

void Group::raise_closed(nb::handle self) const {
  raise(self.attr("_closed_error")(core->is_inherited()));
}

void Group::raise_for(nb::handle self, const SharedFailure& failure) const {
  if (!failure) [[likely]]
    return;
  const std::uint64_t uncounted = membership().heading.uncounted;
  const std::uint64_t number = std::max(failure->call + 1, uncounted) - uncounted;  // from 1
  raise(self.attr("_error")(
      static_cast<int>(failure->kind), failure->call == kNoCall ? nb::none() : nb::cast(number),
      to_python(failure->blames), decode(failure->during), failure->timeout * 1e-9));
}

void Group::rethrow(nb::handle self) const {
  try {
    throw;
  } catch (const Communicator::Closed&) {
    raise_closed(self);
  } catch (const Communicator::Busy&) {
    raise(self.attr("_busy_error")());
  }
}

bool Group::await(nb::handle self, Task& task, Nanos patience) {
  if (core->is_inherited()) raise_closed(self);
  Waiter waiter(*this, self, task, nullptr, patience);
  const bool finished = core->wait(task, waiter);
  waiter.resume();
  if (!finished && PyErr_Occurred()) throw Interruption();
  return finished;
}

bool Group::warn(nb::handle self, const Task& task, WaitWarning& warning, Nanos waited) {
  if (const auto blames = core->overdue_warning(task, warning, waited)) {
    try {
      self.attr("_warn")(decode(task.text()), waited * 1e-9, to_python(*blames));
    } catch (nb::python_error& error) {
      if (is_interruption(error)) throw;
      error.discard_as_unraisable(self);
    }
  }
  return task.timeout != kNever;
}

void bind_group(nb::module_& module) {
  nb::class_<Origin>(module, "Origin");
  nb::class_<Layout>(module, "Layout").def("__init__", make_layout);
  module.def("open_world", open_world);
  module.def("finish_deliveries", finish_deliveries);

  nb::class_<Group>(module, "Group")
      .def("__init__", make_group)
      .def("_is_closed", [](Group& self) { return self.core->is_closed(); })
      .def("_start_counting", [](Group& self) { self.core->start_counting(); })
      .def("_refuse", [](Group& self, const std::string& text) { self.core->refuse(text); })
      .def("_abort", [](Group& self, const std::string& reason) { self.core->abort(reason); })
      .def("_break_off",
           [](Group& self, const std::string& during) {
             self.core->break_off(self.core->next_call(), during, kInterrupted);
           })
      .def("_count_unclaimed", [](Group& self, int change) { self.unclaimed += change; })
      .def("_waiting",
           [](Group& self, std::size_t most) {
             using Envelopes = std::vector<std::pair<int, std::int64_t>>;
             if (self.core->is_closed()) return Envelopes();
             return self.world()->messages().waiting(self.membership(), most);
           })
      .def("_deliver",
           [](Group& self, bool is_failing) {
             return to_python(interruptibly(
                 [&](Caller& caller) { return self.core->deliver(is_failing, caller); }));
           })
      .def("_leave",
           [](Group& self, const std::string& error) { return to_python(self.close(error)); })
      .def("_lost", [](Group& self) { return self.core->lost(); })
      .def("_statistics", statistics);
}

}  // namespace coterie
