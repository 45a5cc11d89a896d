// Who is in a group, and what has passed between them.
#pragma once

#include <algorithm>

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
    for (int i = 0; i < size(); ++i) by_rank_.push_back({ranks[i], i});
    std::ranges::sort(by_rank_, {}, &Place::rank);
    member = member_of(own_rank);
  }
  int size() const { return ranks.size(); }
  // Or -1 for a rank of the world that is not in the group.
  int member_of(int rank) const {
    const auto found = std::ranges::lower_bound(by_rank_, rank, {}, &Place::rank);
    return found != by_rank_.end() && found->rank == rank ? found->member : -1;
  }
  // Counts a call, and enters it in the journal. Needs the journal's lock.
  COTERIE_HOT void record(Task& task, bool blocks) {
    using enum journal::Mode;
    CallStats& stats = call_stats[static_cast<int>(task.summary.kind)];
    ++stats.calls, stats.bytes += task.input_size;
    journal::calls.open(task.mark, heading, task, blocks ? kBlocking : kAsync);
  }

  const std::shared_ptr<GroupHealth> health;
  const std::vector<int> ranks;  // each member's number in the world
  int member;                    // this rank
  journal::Heading heading;

  std::vector<PeerTraffic> collectives, messages;
  std::vector<std::atomic<Nanos>> waited;
  std::array<CallStats, kKinds> call_stats;  // guarded by the journal's lock

  // These change only under the message engine's lock.
  std::atomic<int> sends = 0;      // under way
  std::uint64_t was_sound_at = 0;  // the news at which no member had gone
  std::set<int> reported_dead;     // those that a receive from anyone has raised for

 private:
  struct Place {
    int rank, member;
  };
  SmallVector<Place, 4> by_rank_;
};

// Whether a rank is gone from a group, and how. Needs the control plane's lock.
inline std::optional<Blame> absence(ControlPlane& control, const GroupHealth& health, int rank) {
  const auto departure = health.departures.find(rank);
  if (departure == health.departures.end() || control.peer(rank).was_altered)
    return control.peer(rank).end;
  return Blame{rank, Cause::kLeft, departure->second.error};
}

// A rank that finished its program and left is gone, but not dead.
inline bool is_death(const Blame& end) {
  return end.cause == Cause::kDied || end.cause == Cause::kUnreachable || !end.text.empty();
}

}  // namespace coterie
