// coterie._native.health: failures of a collective whose work goes on outside the core, on a GPU.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/group.hpp"
#include "python/submodules.hpp"

namespace coterie {
namespace {

// Raises the group's failure if it has one, or else the one that `find` makes for it.
template <class Find>
void judge(nb::handle self, bool collective, Find find) {
  Group& group = nb::cast<Group&>(self);
  group.check_open(self);
  ControlPlane& control = group.world()->control();
  GroupHealth& health = *group.membership().health;
  SharedFailure ending;
  {
    std::lock_guard lock(control.mutex);
    if (!health.failure && !health.ending) {
      if (std::optional<Failure> found = find(control, health))
        control.fail(health, std::move(*found));
    }
    ending = health.ending || !collective ? health.ending : health.failure;
  }
  group.raise_for(self, ending);
}

void check_open(nb::handle self) {
  judge(self, false, [](ControlPlane&, GroupHealth&) { return std::optional<Failure>(); });
}

void check(nb::handle self, std::uint64_t call, const std::string& during) {
  judge(self, true, [&](ControlPlane& control, GroupHealth& health) -> std::optional<Failure> {
    std::vector<Blame> dead;
    for (const int rank : health.members) {
      if (const auto end = absence(control, health, rank); end && is_death(*end))
        dead.push_back(*end);
    }
    if (dead.empty()) return {};
    return Failure{Failure::Kind::kLost, call, std::move(dead), during};
  });
}

void time_out(nb::handle self, std::uint64_t call, const std::string& during,
              const std::vector<std::size_t>& members, Nanos timeout) {
  judge(self, true, [&](ControlPlane&, GroupHealth& health) -> std::optional<Failure> {
    std::vector<Blame> slow;
    for (const std::size_t member : members) {
      slow.push_back({health.members.at(member), Cause::kSlow, ""});
    }
    return Failure{Failure::Kind::kDeadline, call, std::move(slow), during, timeout};
  });
}

void give_up(nb::handle self, std::uint64_t call, const std::string& during,
             const std::string& why) {
  judge(self, true, [&](ControlPlane& control, GroupHealth&) -> std::optional<Failure> {
    return Failure{Failure::Kind::kLost, call, {{control.rank(), Cause::kGaveUp, why}}, during};
  });
}

// A member's answer follows, on its link, any failure that it knew of.
std::vector<std::size_t> call_roll(nb::handle self, Nanos since) {
  std::vector<std::size_t> silent;
  judge(self, true, [&](ControlPlane& control, GroupHealth& health) {
    for (std::size_t member = 0; member < health.members.size(); ++member) {
      const int rank = health.members[member];
      if (rank == control.rank() || absence(control, health, rank)) continue;
      if (health.reports[rank].answered >= since) continue;
      control.ask(health, rank, os::now());
      silent.push_back(member);
    }
    return std::optional<Failure>();
  });
  return silent;
}

const Submodule submodule("health", [](nb::module_& module) {
  module.def("next_call", [](Group& group) { return group.membership().health->issued.load(); });
  module.def("check_open", check_open);
  module.def("check", check);
  module.def("call_roll", call_roll);
  module.def("time_out", time_out);
  module.def("give_up", give_up);
});

}  // namespace
}  // namespace coterie
