#include "engine/inquest.hpp"

#include <algorithm>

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

std::optional<Failure> Inquest::examine(const Task& task, Symptoms symptoms, Nanos now) {
  const Recipe& recipe = task.recipe();
  const auto failure = [&](Failure::Kind kind, std::vector<Blame> blames) {
    return Failure{kind, task.call, std::move(blames), recipe.text};
  };
  if (ledger_.standing.call != task.call) {
    ledger_.standing = {task.call, recipe.signature, recipe.form, recipe.text};
    symptoms.moved = true;
  }
  if (symptoms.moved) stalled_since_ = now, next_question_ = now + kFirstQuestion;

  if (now >= next_question_) {
    node_.ask(ledger_, roster_.ranks[symptoms.lane.awaited()], now);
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
    if (std::ssize(blames) < roster_.size() && now < stalled_since_ + kPatience) return {};
    return failure(Failure::Kind::kMismatch, std::move(blames));
  }
  if (auto blames = losses(task, symptoms.lane, now); !blames.empty()) {
    return failure(Failure::Kind::kLost, std::move(blames));
  }
  if (auto summoned = summons(ledger_, task.call, recipe.text)) return summoned;
  return overdue(task, symptoms.lane.awaited(), now);
}

// The calls of all ranks known to be in this one, if they differ or `list_all`.
std::vector<Blame> Inquest::disagreement(bool list_all) const {
  const Standing& own = ledger_.standing;
  std::vector<Blame> calls{{node_.rank(), Cause::kCalled, own.text}};
  bool differ = false;
  std::uint32_t form = own.form;
  for (const auto& [rank, report] : ledger_.reports) {
    const Standing& theirs = report.standing;
    if (theirs.call != own.call) continue;
    calls.push_back({rank, Cause::kCalled, theirs.text});
    if (!form) form = theirs.form;
    differ |= theirs.signature != own.signature || (theirs.form && theirs.form != form);
  }
  if (const auto refused = ledger_.refusals.find(own.call); refused != ledger_.refusals.end()) {
    for (const auto& [rank, text] : refused->second) calls.push_back({rank, Cause::kCalled, text});
    differ = true;
  }
  return differ || list_all ? calls : std::vector<Blame>();
}

std::vector<Blame> Inquest::losses(const Task& task, const Lane& lane, Nanos now) {
  const int awaited = roster_.ranks[lane.awaited()];
  std::vector<Blame> gone;
  bool certain = false;
  Nanos since = 0;
  for (const int rank : roster_.ranks) {
    const Node::Peer& peer = node_.peer(rank);
    if (const auto left = ledger_.departures.find(rank); left != ledger_.departures.end()) {
      if (left->second.completed > task.call) continue;
      gone.push_back({rank, Cause::kLeft, left->second.error});
      certain = true;
    } else if (peer.end) {
      gone.push_back(*peer.end);
      since = std::max(since, peer.ended_at);
      certain |= peer.end->cause == Cause::kUnreachable ||
                 (rank == awaited && lane.is_quiet(lane.awaited(), now - peer.ended_at));
    }
  }
  std::stable_partition(gone.begin(), gone.end(), is_death);
  if (certain) return gone;

  if (gone.empty()) {
    // The reason for a stream's end comes over the control link, and may be a little behind.
    if (!lane.is_cut(lane.awaited())) return {};
    look_again(now + kSoon);
    if (now < stalled_since_ + 2 * kPatience) return {};
    return {{awaited, Cause::kUnreachable, "the connection was closed"}};
  }
  // A rank that ended without a word may have completed this call, but only if all had entered it.
  // Then whoever still needs it will find that out, and say so.
  call_roll(since, now);
  look_again(now + kSoon);
  // Silence shows nothing after a clean exit: at a job's end on a crowded host it is common.
  const bool late = is_death(gone.front()) && now >= std::max(since, stalled_since_) + kPatience;
  const auto shows_it = [&](const Blame& blame) { return blame.cause == Cause::kAbsent || late; };
  return std::ranges::any_of(absentees(task, since), shows_it) ? gone : std::vector<Blame>();
}

std::optional<Failure> Inquest::overdue(const Task& task, int awaited, Nanos now) {
  if (now < task.deadline) return {};
  if (task.noticed_late == 0) task.noticed_late = now;
  next_look_ = now + kSoon;
  if (!call_roll(task.noticed_late, now) && now < task.noticed_late + kPatience) return {};
  std::vector<Blame> blames = absentees(task, task.noticed_late);
  if (blames.empty()) blames.push_back({roster_.ranks[awaited], Cause::kSlow, ""});
  return Failure{Failure::Kind::kDeadline, task.call, blames, task.recipe().text, task.timeout};
}

bool Inquest::call_roll(Nanos since, Nanos now) {
  bool complete = true;
  for (const int rank : roster_.ranks) {
    if (rank == node_.rank() || absence(node_, ledger_, rank)) continue;
    if (ledger_.reports[rank].answered >= since) continue;
    node_.ask(ledger_, rank, now);
    complete = false;
  }
  return complete;
}

std::vector<Blame> Inquest::absentees(const Task& task, Nanos since) const {
  std::vector<Blame> blames;
  for (const auto& [rank, report] : ledger_.reports) {
    if (absence(node_, ledger_, rank)) continue;
    if (report.answered < since) {
      blames.push_back({rank, Cause::kSilent, ""});
    } else if (report.issued <= task.call) {
      blames.push_back({rank, Cause::kAbsent, ""});
    }
  }
  return blames;
}

}  // namespace coterie
