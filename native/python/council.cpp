// coterie._native.council. Its stub says what each name is for.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/group.hpp"
#include "python/submodules.hpp"

namespace coterie {
namespace {

using Owner = nb::pointer_and_handle<Group>;
using Members = std::vector<int>;

// An open group's ledger, under the node's lock.
struct Sitting {
  explicit Sitting(Owner owner)
      : world((owner.p->check_open(owner.h), owner.p->world())),
        node(world->node()),
        roster(owner.p->roster()),
        ledger(*roster.ledger),
        lock(node.mutex) {}

  Frame frame(Council::Matter matter) const {
    return Frame(Topic::kCouncil).number(ledger.id).choice(matter);
  }
  std::vector<Blame> absences() const {
    std::vector<Blame> ends;
    for (const int rank : roster.ranks) {
      if (const auto end = absence(node, ledger, rank)) ends.push_back(*end);
    }
    return ends;
  }
  void tell(const Members& members, const Frame& frame) {
    for (const int member : members) {
      const int rank = roster.ranks.at(member);
      if (!ledger.departures.contains(rank)) node.tell(rank, frame, true);
    }
  }

  const std::shared_ptr<World> world;
  Node& node;
  Roster& roster;
  Ledger& ledger;
  std::unique_lock<std::mutex> lock;
};

void post(Owner owner, const Members& members, const nb::bytes& note) {
  Sitting sitting(owner);
  sitting.tell(members, sitting.frame(Council::Matter::kNote).text({note.c_str(), note.size()}));
}

void summon(Owner owner, const Members& members, const std::string& why) {
  Sitting sitting(owner);
  Failure failure{Failure::Kind::kLost, sitting.ledger.completed, sitting.absences()};
  if (failure.blames.empty()) failure.blames.push_back({sitting.node.rank(), Cause::kGaveUp, why});
  Frame frame = sitting.frame(Council::Matter::kSummons);
  failure.write(frame.number(sitting.ledger.council.entered));
  sitting.tell(members, frame);
}

void evict(Owner owner, const Members& members) {
  Sitting sitting(owner);
  Failure failure{Failure::Kind::kLost, 0};
  for (const int member : members) {
    const int rank = sitting.roster.ranks.at(member);
    const Blame blame = absence(sitting.node, sitting.ledger, rank)
                            .value_or(Blame{rank, Cause::kUnreachable, "it was left out"});
    Frame frame = sitting.frame(Council::Matter::kEviction);
    Failure{Failure::Kind::kLost, 0, {blame}}.write(frame);
    sitting.tell({member}, frame);
    sitting.ledger.missed.insert(rank);
    failure.blames.push_back(blame);
  }
  failure.call = sitting.ledger.issued;
  failure.during = "its next collective";
  if (!members.empty()) sitting.node.fail(sitting.ledger, std::move(failure));
}

bool is_evicted(Group& group) {
  if (group.is_closed() || group.is_inherited()) return false;
  std::lock_guard lock(group.world()->node().mutex);
  const Ledger* ledger = group.roster().ledger.get();
  while (ledger && !ledger->council.evicted) ledger = ledger->council.parent.get();
  return ledger;
}

nb::tuple collect(Owner owner) {
  Sitting sitting(owner);
  const SharedFailure ending = sitting.ledger.ending;
  const std::uint64_t news = sitting.node.news();
  const bool broken = sitting.ledger.failure != nullptr;
  const auto notes = std::exchange(sitting.ledger.council.notes, {});
  const std::vector<Blame> ends = sitting.absences();
  sitting.lock.unlock();  // making Python objects can collect a group, which takes it

  owner.p->raise_for(owner.h, ending);
  nb::list heard;
  for (const auto& [rank, note] : notes) {
    const int member = sitting.roster.member_of.at(rank);
    heard.append(nb::make_tuple(member, nb::bytes(note.data(), note.size())));
  }
  return nb::make_tuple(news, heard, to_python(ends), broken);
}

void heed_ancestors(Owner owner, const std::string& during) {
  Sitting sitting(owner);
  const Ledger* const parent = sitting.ledger.council.parent.get();
  std::optional<Failure> failure = parent ? summons(*parent, kNoCall, during) : std::nullopt;
  sitting.lock.unlock();
  if (failure) owner.p->raise_for(owner.h, std::make_shared<Failure>(std::move(*failure)));
}

void await_news(Owner owner, std::uint64_t seen, nb::handle timeout) {
  owner.p->check_open(owner.h);
  const std::shared_ptr<World> world = owner.p->world();
  const Nanos deadline = os::now() + std::min(parse_timeout(timeout.ptr()), kTick);
  const std::uint32_t bell = Doorbell::bit_of(owner.p->roster().ledger->id);
  Gil gil;
  gil.drop();
  const std::uint32_t ticket = world->node().doorbell().arm(bell);
  if (world->node().news() == seen) world->node().doorbell().sleep(ticket, bell, deadline);
}

nb::tuple sound_out(Owner owner, int member) {
  Sitting sitting(owner);
  const int rank = sitting.roster.ranks.at(member);
  sitting.node.ask(sitting.ledger, rank, os::now());
  const Nanos answered = sitting.ledger.reports[rank].answered;
  const bool ahead = sitting.ledger.reports[rank].issued > sitting.ledger.issued;
  sitting.lock.unlock();
  return nb::make_tuple(answered, ahead);
}

const Submodule council("council", [](nb::module_& module) {
  module.def("descend", [](Owner child, Group& parent) {
    Sitting(child).ledger.council.parent = parent.roster().ledger;
  });
  module.def("enter", [](Owner owner, std::uint64_t number) {
    Sitting(owner).ledger.council.entered = number;
  });
  module.def("post", post);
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
