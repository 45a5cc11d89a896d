#include "control/ledger.hpp"

namespace coterie {

void Failure::write(Frame& frame) const {
  frame.number(static_cast<std::uint64_t>(kind)).number(call).text(during).number(timeout);
  frame.number(blames.size());
  for (const Blame& blame : blames) {
    frame.number(blame.rank).number(static_cast<std::uint64_t>(blame.cause)).text(blame.text);
  }
}

Failure Failure::read(Fields& fields, int world_size) {
  Failure failure{fields.choice(Kind::kClosed), fields.number()};
  failure.during = fields.text();
  failure.timeout = fields.number();
  for (auto count = fields.number_below(world_size + 1); count > 0; --count) {
    failure.blames.push_back({static_cast<int>(fields.number_below(world_size)),
                              fields.choice(Cause::kClosed), fields.text()});
  }
  if (failure.blames.empty()) throw BadFrame();
  return failure;
}

void Standing::write(Frame& frame) const {
  frame.number(call).number(signature).number(form).text(text);
}

Standing Standing::read(Fields& fields) {
  return {fields.number(), fields.number(), static_cast<std::uint32_t>(fields.number()),
          fields.text()};
}

}  // namespace coterie
