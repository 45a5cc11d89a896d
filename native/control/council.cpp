#include "control/council.hpp"

#include "control/ledger.hpp"

namespace coterie {

void hear_council(Ledger& ledger, int from, Fields& fields, int world_size) {
  Council& council = ledger.council;
  switch (fields.choice(Council::Matter::kEviction)) {
    case Council::Matter::kNote:
      council.notes.emplace_back(from, fields.text());
      return;
    case Council::Matter::kSummons:
      if (const std::uint64_t number = fields.number(); number > council.summoned_to) {
        council.summons = std::make_shared<Failure>(Failure::read(fields, world_size));
        council.summoned_to = number;
      }
      return;
    case Council::Matter::kEviction:
      council.summons = std::make_shared<Failure>(Failure::read(fields, world_size));
      council.summoned_to = kNoCall;
      council.evicted = true;
      if (!ledger.ending) ledger.ending = council.summons;
      ledger.broken_from = 0;
      return;
  }
}

std::optional<Failure> summons(const Ledger& ledger, std::uint64_t call,
                               const std::string& during) {
  for (const Ledger* group = &ledger; group; group = group->council.parent.get()) {
    const Council& council = group->council;
    if (council.summoned_to <= council.entered) continue;
    // The summoner completed the calls before that one, so this rank can too.
    if (group == &ledger && call < council.summons->call) continue;
    return Failure{Failure::Kind::kLost, call, council.summons->blames, during};
  }
  return {};
}

}  // namespace coterie
