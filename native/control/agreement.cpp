#include "control/agreement.hpp"

#include "control/health.hpp"

namespace coterie {

void hear_agreement(GroupHealth& health, int from, Fields& fields, int world_size) {
  Agreement& agreement = health.agreement;
  switch (fields.choice(Agreement::Matter::kEviction)) {
    case Agreement::Matter::kNote:
      agreement.notes.emplace_back(from, fields.text());
      return;
    case Agreement::Matter::kSummons:
      if (const std::uint64_t number = fields.number(); number > agreement.summoned_to) {
        agreement.summons = std::make_shared<Failure>(Failure::read(fields, world_size));
        agreement.summoned_to = number;
      }
      return;
    case Agreement::Matter::kEviction:
      agreement.summons = std::make_shared<Failure>(Failure::read(fields, world_size));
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
