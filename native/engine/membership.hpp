// Who is in a group, and what has passed between them.
#pragma once

#include <unordered_map>

#include "engine/channel.hpp"
#include "engine/task.hpp"
#include "journal/journal.hpp"

namespace coterie {

struct Membership {
  struct CallStats {
    std::uint64_t calls = 0, bytes = 0;
    Nanos waited = 0;
  };

  Membership(std::shared_ptr<GroupHealth> group, std::vector<int> members, int own_rank)
      : health(std::move(group)),
        ranks(std::move(members)),
        collectives(ranks.size()),
        messages(ranks.size()),
        waited(ranks.size()) {
    for (int i = 0; i < size(); ++i) member_of[ranks[i]] = i;
    member = member_of.at(own_rank);
  }
  int size() const { return ranks.size(); }
  // Enters a call in the journal. Needs the GIL.
  void record(Task& task, bool blocks) const {
    using enum journal::Mode;
    journal::calls.open(task.mark, heading, task.recipe(), task.call, blocks ? kBlocking : kAsync);
  }

  const std::shared_ptr<GroupHealth> health;
  const std::vector<int> ranks;  // each member's number in the world
  std::unordered_map<int, int> member_of;
  int member;  // this rank
  journal::Heading heading;

  std::vector<PeerTraffic> collectives, messages;
  std::vector<std::atomic<Nanos>> waited;
  std::array<CallStats, Recipe::kTallies> call_stats;  // guarded by the GIL

  // The dead that a receive from anyone has raised for. Guarded by the message engine's lock.
  std::set<int> mourned;
};

// Whether a rank is gone from a group, and how. Needs the control plane's lock.
inline std::optional<Blame> absence(ControlPlane& control, const GroupHealth& health, int rank) {
  const auto departure = health.departures.find(rank);
  if (departure == health.departures.end()) return control.peer(rank).end;
  return Blame{rank, Cause::kLeft, departure->second.error};
}

// A rank that finished its program and left is gone, but not dead.
inline bool is_death(const Blame& end) {
  return end.cause == Cause::kDied || end.cause == Cause::kUnreachable || !end.text.empty();
}

}  // namespace coterie
