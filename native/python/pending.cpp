#include "python/pending.hpp"

#include "python/signals.hpp"

namespace coterie {

Pending::~Pending() {
  if (task && !task->is_done()) new Request(std::move(request));
}

nb::object Pending::result() {
  if (group().is_inherited()) group().check_open(owner);
  if (value_) return value_;
  if (!task->is_done() || !request.first.native) throw std::logic_error("the result is not there");
  group().raise_for(owner, task->failure);
  {
    struct Making {
      int& depth;
      ~Making() { --depth; }
    } making{++making_};
    value_ = request.result(owner, *task, false);
  }
  if (task->recipe().action != Recipe::Action::kReceive) release();
  return value_;
}

void Pending::release() {
  if (making_ == 0 && task->is_done()) request = {};
}

bool Pending::withdraw() {
  if (task->recipe().action == Recipe::Action::kCollective) {
    if (!std::exchange(unclaimed_, true)) ++group().unclaimed;
    return true;
  }
  return group().cancel(*task) || group().withdraw(request, *task);
}

void Pending::claim() {
  if (std::exchange(unclaimed_, false)) --group().unclaimed;
  release();
}

void bind_pending(nb::module_& module) {
  nb::class_<WaitWarning>(module, "WaitWarning").def(nb::init<>());
  nb::class_<Pending>(module, "Pending")
      .def("done",
           [](Pending& self) { return self.task->is_done() || self.group().is_inherited(); })
      .def("cancelled", [](Pending& self) { return self.task->is_done() && self.task->cancelled; })
      .def("finishes", [](Pending& self) { return self.request.finish.is_valid(); })
      .def("sends",
           [](Pending& self) { return self.task->recipe().action == Recipe::Action::kSend; })
      .def("cancel", [](Pending& self) { return self.group().cancel(*self.task); })
      .def("wait",
           [](Pending& self, nb::handle timeout) {
             return self.group().await(self.owner, *self.task, parse_timeout(timeout.ptr()));
           })
      .def("warn",
           [](Pending& self, WaitWarning& warning, nb::handle waited) {
             return self.group().warn(self.owner, *self.task, warning, parse_timeout(waited.ptr()));
           })
      .def("result", &Pending::result)
      .def("withdraw", &Pending::withdraw)
      .def("claim", &Pending::claim);

  module.def("completions", Completions::count);
  module.def("add_completion", Completions::add);
  module.def("await_completion", [](std::uint32_t seen, nb::handle timeout) {
    const Nanos deadline = os::now() + std::min(parse_timeout(timeout.ptr()), 3600 * kSecond);
    Gil gil;
    gil.drop();
    Completions::sleep(seen, deadline);
  });
}

}  // namespace coterie
