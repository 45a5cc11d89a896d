#include "engine/diagnosis.hpp"

#include <algorithm>

#include "engine/agreed_flags.hpp"

namespace coterie {
namespace {

// Ranks that disagree may run different plans and never see each other's headers. They then wait
// in a circle, in which some rank waits for one that made another call, and asking shows it.
constexpr Nanos kFirstQuestion = 20 * kMillisecond;
constexpr Nanos kBetweenQuestions = 250 * kMillisecond;
// A member that has not answered after this long is taken to be frozen.
constexpr Nanos kPatience = 400 * kMillisecond;
constexpr Nanos kSoon = 20 * kMillisecond;

}  // namespace

std::optional<Failure> Diagnosis::examine(const Collective& task, Executor::Symptoms symptoms,
                                          bool moved, Nanos now) {
  if (health_.current.call != task.number) {
    health_.current = {task.number, task.signature, task.flags, task.text()};
    moved = true;
  }
  const std::string& text = health_.current.text;
  const auto failure = [&](Failure::Kind kind, std::vector<Blame> blames) {
    return Failure{kind, task.number, std::move(blames), text};
  };
  health_.current.awaited = membership_.ranks[symptoms.awaited];
  heard_ = std::move(symptoms.heard);
  if (moved) stalled_since_ = now, next_question_ = now + kFirstQuestion;

  if (now >= next_question_) {
    control_.ask(health_, membership_.ranks[symptoms.awaited], now);
    next_question_ = now + kBetweenQuestions;
  }
  next_look_ = std::min(next_question_, task.deadline);

  if (auto blames = disagreement(false); !blames.empty()) {
    return failure(Failure::Kind::kMismatch, std::move(blames));
  }
  if (symptoms.confused) {
    call_roll(now - kSoon, now);
    look_again(now + kSoon);
    auto blames = disagreement(true);
    if (std::ssize(blames) < membership_.size() && now < stalled_since_ + kPatience) return {};
    return failure(Failure::Kind::kMismatch, std::move(blames));
  }
  if (auto blames = losses(task, symptoms, now); !blames.empty()) {
    return failure(Failure::Kind::kLost, std::move(blames));
  }
  if (auto summoned = summons(health_, task.number, text)) return summoned;
  return overdue(task, now);
}

// The calls of all ranks known to be in this one, if they differ or `list_all`.
std::vector<Blame> Diagnosis::disagreement(bool list_all) const {
  const CurrentCall& own = health_.current;
  std::vector<Blame> calls{{control_.rank(), Cause::kCalled, own.text}};
  bool differ = false;
  std::uint32_t flags = own.flags;
  for (const auto& [rank, report] : health_.reports) {
    const CurrentCall& theirs = report.current;
    if (theirs.call != own.call) continue;
    calls.push_back({rank, Cause::kCalled, theirs.text});
    differ |= theirs.signature != own.signature || !agreed_flags::merge(flags, theirs.flags);
  }
  if (const auto refused = health_.refusals.find(own.call); refused != health_.refusals.end()) {
    for (const auto& [rank, text] : refused->second) calls.push_back({rank, Cause::kCalled, text});
    differ = true;
  }
  return differ || list_all ? calls : std::vector<Blame>();
}

std::vector<Blame> Diagnosis::losses(const Task& task, const Executor::Symptoms& symptoms,
                                     Nanos now) {
  const int awaited = membership_.ranks[symptoms.awaited];
  std::vector<Blame> gone;
  bool certain = false;
  Nanos since = 0;
  for (const int rank : membership_.ranks) {
    const ControlPlane::Peer& peer = control_.peer(rank);
    if (const auto left = health_.departures.find(rank);
        left != health_.departures.end() && !peer.was_altered) {
      if (left->second.completed > task.number) continue;
      gone.push_back({rank, Cause::kLeft, left->second.error});
      certain = true;
    } else if (peer.end) {
      gone.push_back(*peer.end);
      since = std::max(since, peer.ended_at);
      certain |= peer.end->cause == Cause::kUnreachable ||
                 (rank == awaited && now - peer.ended_at >= symptoms.quiet_after);
    }
  }
  std::stable_partition(gone.begin(), gone.end(), is_death);
  if (certain) return gone;

  if (gone.empty()) {
    // The reason for a stream's end comes over the control link, and may be a little behind.
    if (!symptoms.is_cut) return {};
    look_again(now + kSoon);
    if (now < stalled_since_ + 2 * kPatience) return {};
    return {{awaited, Cause::kUnreachable, "the connection was closed"}};
  }
  // A rank that ended without a word may have completed this call, but only if all had entered it.
  // Then whoever still needs it will find that out, and say so.
  // Every rank that waits asks a few, so one that has not entered is asked by some rank.
  for (const int rank : control_.fingers(health_, true)) ask_unless_answered(rank, since, now);
  for (const auto& [rank, report] : health_.reports) ask_unless_answered(rank, since, now);
  look_again(now + kSoon);
  // Silence shows nothing after a clean exit: at a job's end on a crowded host it is common.
  const bool late = is_death(gone.front()) && now >= std::max(since, stalled_since_) + kPatience;
  const auto shows_it = [&](const Blame& blame) { return blame.cause == Cause::kAbsent || late; };
  return std::ranges::any_of(unaccounted(task, since), shows_it) ? gone : std::vector<Blame>();
}

std::optional<Failure> Diagnosis::overdue(const Task& task, Nanos now) {
  if (now < task.deadline) return {};
  if (task.noticed_late == 0) task.noticed_late = now;
  next_look_ = now + kSoon;
  if (!call_roll(task.noticed_late, now) && now < task.noticed_late + kPatience) return {};
  const std::vector<Blame> blames = absentees(task, task.noticed_late);
  return Failure{Failure::Kind::kDeadline, task.number, blames, task.text(), task.timeout};
}

bool Diagnosis::call_roll(Nanos since, Nanos now) {
  bool complete = true;
  for (const int rank : membership_.ranks) complete &= ask_unless_answered(rank, since, now);
  return complete;
}

// Returns whether there is no need to.
bool Diagnosis::ask_unless_answered(int rank, Nanos since, Nanos now) {
  if (rank == control_.rank() || absence(control_, health_, rank)) return true;
  if (health_.reports[rank].answered >= since) return true;
  control_.ask(health_, rank, now);
  return false;
}

// The members that have not said that they made the call.
std::vector<Blame> Diagnosis::unaccounted(const Task& task, Nanos since) const {
  std::vector<Blame> blames;
  for (const auto& [rank, report] : health_.reports) {
    if (absence(control_, health_, rank)) continue;
    if (report.answered < since) {
      blames.push_back({rank, Cause::kSilent, ""});
    } else if (report.issued <= task.number) {
      blames.push_back({rank, Cause::kAbsent, ""});
    }
  }
  return blames;
}

std::vector<Blame> Diagnosis::absentees(const Task& task, Nanos since) const {
  std::map<int, Blame> found;
  const auto follow = [&](int rank) {
    for (const Blame& blame : follow_waits(rank, task, since)) found.emplace(blame.rank, blame);
  };
  // No rank finishes a call before all have entered it.
  const bool all_entered = std::ranges::any_of(
      membership_.ranks, [&](int rank) { return has_finished(rank, task.number); });
  for (const Blame& blame : unaccounted(task, since)) {
    const bool heard =
        health_.current.call == task.number && heard_[membership_.member_of(blame.rank)];
    // A silent rank that entered may have done its part. It counts only if a rank waits for it.
    if (blame.cause == Cause::kAbsent || !(all_entered || heard)) follow(blame.rank);
  }
  follow(control_.rank());

  std::vector<Blame> blames;
  for (const auto& [rank, blame] : found) blames.push_back(blame);
  const auto is_vague = [&](const Blame& blame) {
    return (blame.cause == Cause::kSlow || blame.cause == Cause::kBusy) &&
           !control_.is_out_of_descriptors(blame.rank);
  };
  if (!std::ranges::all_of(blames, is_vague)) std::erase_if(blames, is_vague);
  return control_.blame_shortages(std::move(blames));
}

// Goes from each rank to the one that it waits for, and gives the last.
std::vector<Blame> Diagnosis::follow_waits(int first, const Task& task, Nanos since) const {
  std::vector<int> path{first};
  for (int next; (next = awaited_by(path.back(), since)) >= 0; path.push_back(next)) {
    const auto circle = std::ranges::find(path, next);
    if (circle != path.end()) {
      // Plans don't deadlock, so data is on its way between these ranks.
      std::vector<Blame> blames;
      for (const int rank : std::span(circle, path.end())) {
        if (rank != control_.rank()) blames.push_back({rank, Cause::kSlow, ""});
      }
      if (blames.empty()) blames.push_back({next, Cause::kBusy, ""});
      return blames;
    }
    if (has_finished(next, task.number)) return {{path.back(), Cause::kBusy, ""}};
  }
  const int last = path.back();
  if (last == control_.rank()) return {{last, Cause::kBusy, ""}};
  const auto report = health_.reports.find(last);
  if (report == health_.reports.end() || absence(control_, health_, last)) {
    return {{last, Cause::kSlow, ""}};
  }
  if (report->second.answered < since) return {{last, Cause::kSilent, ""}};
  return {{last, report->second.issued <= task.number ? Cause::kAbsent : Cause::kSlow, ""}};
}

// The member that `rank` is known to wait for in one of the group's collectives, or -1.
int Diagnosis::awaited_by(int rank, Nanos since) const {
  if (control_.is_out_of_descriptors(rank)) return -1;  // which is why it waits, if it does
  const CurrentCall* current = &health_.current;
  std::uint64_t completed = health_.completed;
  if (rank != control_.rank()) {
    const auto report = health_.reports.find(rank);
    if (report == health_.reports.end() || report->second.answered < since) return -1;
    current = &report->second.current;
    completed = report->second.completed;
  }
  const bool waits = current->call >= completed && membership_.member_of(current->awaited) >= 0;
  return waits ? current->awaited : -1;
}

bool Diagnosis::has_finished(int rank, std::uint64_t call) const {
  if (const auto left = health_.departures.find(rank); left != health_.departures.end()) {
    return left->second.completed > call;
  }
  const auto report = health_.reports.find(rank);
  return report != health_.reports.end() && report->second.completed > call;
}

}  // namespace coterie
