#include "control/agreement.hpp"

#include "control/control_plane.hpp"

namespace coterie {

Frame agreement_frame(const GroupHealth& health, Agreement::Matter matter) {
  return Frame(Topic::kAgreement).number(health.id).choice(matter);
}

Frame summons_frame(const GroupHealth& health) {
  Frame frame = agreement_frame(health, Agreement::Matter::kSummons);
  health.agreement.summons->write(frame.number(health.agreement.summoned_to));
  return frame;
}

void take_note(ControlPlane& control, GroupHealth& health, Agreement::Note note) {
  Agreement& agreement = health.agreement;
  if (note.number > agreement.concluded) return agreement.notes.push_back(std::move(note));
  if (note.number < agreement.concluded || note.is_decision) return;
  Frame frame = agreement_frame(health, Agreement::Matter::kDecision);
  control.tell(note.from, frame.number(note.number).text(agreement.decision), true);
}

void hear_agreement(ControlPlane& control, GroupHealth& health, int from, Fields& fields) {
  using Matter = Agreement::Matter;
  Agreement& agreement = health.agreement;
  switch (const Matter matter = fields.choice(Matter::kEviction)) {
    case Matter::kNote:
    case Matter::kDecision:
      return take_note(control, health,
                       {from, fields.number(), matter == Matter::kDecision, fields.text()});
    case Matter::kSummons:
      if (const std::uint64_t number = fields.number(); number > agreement.summoned_to) {
        agreement.summons = std::make_shared<Failure>(Failure::read(fields, control.size()));
        agreement.summoned_to = number;
        control.spread(health, summons_frame(health), false);
      }
      return;
    case Matter::kEviction:
      agreement.summons = std::make_shared<Failure>(Failure::read(fields, control.size()));
      agreement.summoned_to = kNoCall;
      agreement.evicted = true;
      if (!health.ending) health.ending = agreement.summons;
      health.broken_from = 0;
      return;
  }
}

std::optional<Failure> summons(const GroupHealth& health, std::uint64_t call,
                               const std::string& during) {
  for (const GroupHealth* group = &health; group; group = group->agreement.parent.get()) {
    const Agreement& agreement = group->agreement;
    if (agreement.summoned_to <= agreement.entered) continue;
    // The summoner completed the calls before that one, so this rank can too.
    if (group == &health && call < agreement.summons->call) continue;
    return Failure{Failure::Kind::kLost, call, agreement.summons->blames, during};
  }
  return {};
}

}  // namespace coterie
