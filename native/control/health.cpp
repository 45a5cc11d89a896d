#include "control/health.hpp"

namespace coterie {

void Blame::write(Frame& frame) const { frame.number(rank).choice(cause).text(text); }

Blame Blame::read(Fields& fields, int world_size, Cause last) {
  return {static_cast<int>(fields.number_below(world_size)), fields.choice(last), fields.text()};
}

void Failure::write(Frame& frame) const {
  frame.choice(kind).number(call).text(during).number(timeout);
  frame.number(blames.size());
  for (const Blame& blame : blames) blame.write(frame);
}

Failure Failure::read(Fields& fields, int world_size) {
  Failure failure{fields.choice(Kind::kClosed), fields.number()};
  failure.during = fields.text();
  failure.timeout = fields.number();
  for (auto count = fields.number_below(world_size + 1); count > 0; --count) {
    failure.blames.push_back(Blame::read(fields, world_size, Cause::kBusy));
    if (failure.blames.back().cause == Cause::kRevoked) throw BadFrame();
  }
  if (failure.blames.empty()) throw BadFrame();
  return failure;
}

void CurrentCall::write(Frame& frame) const {
  frame.number(call).number(signature).number(flags).text(text).number(awaited + 1);
}

CurrentCall CurrentCall::read(Fields& fields) {
  return {fields.number(), fields.number(), static_cast<std::uint32_t>(fields.number()),
          fields.text(),
          static_cast<int>(fields.number_below(std::numeric_limits<int>::max())) - 1};
}

void GroupHealth::note_refusal(std::uint64_t call, int rank, const std::string& text) {
  // A call has completed after these, so every member refused them.
  refusals.erase(refusals.begin(), refusals.lower_bound(completed));
  refusals[call][rank] = text;
}

}  // namespace coterie
