// coterie._native.agreement. Its stub says what each name is for.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/arguments.hpp"
#include "python/group.hpp"
#include "python/submodules.hpp"

namespace coterie {
namespace {

using Owner = nb::pointer_and_handle<Group>;
using Members = std::vector<int>;

// An open group's health record, under the control plane's lock.
struct Sitting {
  explicit Sitting(Owner owner)
      : world((owner.p->check_open(owner.h), owner.p->world())),
        control(world->control()),
        membership(owner.p->membership()),
        health(*membership.health),
        lock(control.mutex) {}

  std::vector<Blame> absences() const {
    std::vector<Blame> ends;
    for (const int rank : membership.ranks) {
      if (const auto end = absence(control, health, rank)) ends.push_back(*end);
    }
    return ends;
  }
  void tell(const Members& members, const Frame& frame) {
    for (const int member : members) {
      const int rank = membership.ranks.at(member);
      if (!health.departures.contains(rank)) control.tell(rank, frame, true);
    }
  }

  const std::shared_ptr<World> world;
  ControlPlane& control;
  Membership& membership;
  GroupHealth& health;
  std::unique_lock<std::mutex> lock;
};

void post(Owner owner, const Members& members, std::uint64_t number, const nb::bytes& note) {
  Sitting sitting(owner);
  Frame frame = agreement_frame(sitting.health, Agreement::Matter::kNote);
  sitting.tell(members, frame.number(number).text({note.c_str(), note.size()}));
}

bool has_left_for(Owner owner, const Members& members) {
  Sitting sitting(owner);
  return std::ranges::none_of(members, [&](int member) {
    return sitting.control.connections().has_unsent(sitting.membership.ranks.at(member));
  });
}

void conclude(Owner owner, const Members& members, std::uint64_t number, const nb::bytes& note) {
  Sitting sitting(owner);
  Agreement& agreement = sitting.health.agreement;
  agreement.concluded = number, agreement.decision.assign(note.c_str(), note.size());
  Frame frame = agreement_frame(sitting.health, Agreement::Matter::kDecision);
  sitting.tell(members, frame.number(number).text(agreement.decision));
  for (Agreement::Note& unread : std::exchange(agreement.notes, {})) {
    take_note(sitting.control, sitting.health, std::move(unread));
  }
}

void summon(Owner owner, const std::string& why) {
  Sitting sitting(owner);
  Agreement& agreement = sitting.health.agreement;
  if (agreement.summoned_to < agreement.entered) {
    Failure failure{Failure::Kind::kLost, sitting.health.completed, sitting.absences()};
    if (failure.blames.empty())
      failure.blames.push_back({sitting.control.rank(), Cause::kGaveUp, why});
    agreement.summons = std::make_shared<Failure>(std::move(failure));
    agreement.summoned_to = agreement.entered;
  }
  if (!agreement.evicted)
    sitting.control.spread(sitting.health, summons_frame(sitting.health), true);
}

void evict(Owner owner, const Members& members) {
  Sitting sitting(owner);
  Failure failure{Failure::Kind::kLost, 0};
  for (const int member : members) {
    const int rank = sitting.membership.ranks.at(member);
    const Blame blame = absence(sitting.control, sitting.health, rank)
                            .value_or(Blame{rank, Cause::kUnreachable, "it was left out"});
    Frame frame = agreement_frame(sitting.health, Agreement::Matter::kEviction);
    Failure{Failure::Kind::kLost, 0, {blame}}.write(frame);
    sitting.tell({member}, frame);
    sitting.health.missed.insert(rank);
    failure.blames.push_back(blame);
  }
  failure.call = sitting.health.issued;
  failure.during = "its next collective";
  if (!members.empty()) sitting.control.fail(sitting.health, std::move(failure));
}

bool is_evicted(Group& group) {
  if (group.core->is_closed()) return false;
  std::lock_guard lock(group.world()->control().mutex);
  const GroupHealth* health = group.membership().health.get();
  while (health && !health->agreement.evicted) health = health->agreement.parent.get();
  return health;
}

nb::tuple collect(Owner owner) {
  Sitting sitting(owner);
  const SharedFailure ending = sitting.health.ending;
  const std::uint64_t news = sitting.control.news();
  const bool broken = sitting.health.failure != nullptr;
  const auto notes = std::exchange(sitting.health.agreement.notes, {});
  const std::vector<Blame> ends = sitting.absences();
  sitting.lock.unlock();  // making Python objects can collect a group, which takes it

  owner.p->raise_for(owner.h, ending);
  nb::list heard;
  for (const auto& [rank, number, is_decision, text] : notes) {
    const int member = sitting.membership.member_of(rank);
    heard.append(nb::make_tuple(member, number, nb::bytes(text.data(), text.size())));
  }
  return nb::make_tuple(news, heard, to_python(ends), broken);
}

void heed_ancestors(Owner owner, const std::string& during) {
  Sitting sitting(owner);
  const GroupHealth* const parent = sitting.health.agreement.parent.get();
  std::optional<Failure> failure = parent ? summons(*parent, kNoCall, during) : std::nullopt;
  sitting.lock.unlock();
  if (failure) owner.p->raise_for(owner.h, std::make_shared<Failure>(std::move(*failure)));
}

void await_news(Owner owner, std::uint64_t seen, nb::handle timeout) {
  owner.p->check_open(owner.h);
  const std::shared_ptr<World> world = owner.p->world();
  const Nanos deadline = os::now() + std::min(parse_timeout(timeout.ptr()), kTick);
  const std::uint32_t bell = Doorbell::bit_of(owner.p->membership().health->id);
  Gil gil;
  gil.drop();
  const std::uint32_t ticket = world->control().doorbell().arm(bell);
  if (world->control().news() == seen) world->control().doorbell().sleep(ticket, bell, deadline);
}

nb::tuple sound_out(Owner owner, int member) {
  Sitting sitting(owner);
  const int rank = sitting.membership.ranks.at(member);
  sitting.control.ask(sitting.health, rank, os::now());
  const Nanos answered = sitting.health.reports[rank].answered;
  const bool ahead = sitting.health.reports[rank].issued > sitting.health.issued;
  const bool has_come = sitting.health.reports[rank].entered >= sitting.health.agreement.entered;
  sitting.lock.unlock();
  return nb::make_tuple(answered, ahead, has_come);
}

const Submodule agreement("agreement", [](nb::module_& module) {
  module.def("enter", [](Owner owner, std::uint64_t number) {
    Sitting(owner).health.agreement.entered = number;
  });
  module.def("post", post);
  module.def("has_left_for", has_left_for);
  module.def("conclude", conclude);
  module.def("summon", summon);
  module.def("evict", evict);
  module.def("is_evicted", is_evicted);
  module.def("collect", collect);
  module.def("heed_ancestors", heed_ancestors);
  module.def("await_news", await_news);
  module.def("sound_out", sound_out);
});

}  // namespace
}  // namespace coterie
