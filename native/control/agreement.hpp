// What a rank has heard of its group's agreements, which coterie._recovery conducts.
//
// Notes travel on the control links. So they never meet the user's messages, wait for a frozen rank
// without holding up their sender, and are all read before the news of that sender's end.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "control/frame.hpp"

namespace coterie {

struct Failure;
struct GroupHealth;

// Guarded by the control plane's lock.
struct Agreement {
  enum class Matter : std::uint8_t {
    kNote,      // a text that only Python reads
    kSummons,   // an agreement's number, and the Failure for calls that keep the reader from it
    kEviction,  // the Failure for all calls of the reader, which the others have left out
  };

  std::shared_ptr<const GroupHealth> parent;       // of a subgroup
  std::vector<std::pair<int, std::string>> notes;  // with their senders
  std::uint64_t entered = 0, summoned_to = 0;      // agreements count from 1
  // What this rank's waiting calls fail with, while a peer waits for it in an agreement.
  std::shared_ptr<const Failure> summons;
  bool evicted = false;
};

void hear_agreement(GroupHealth& health, int from, Fields& fields, int world_size);

// The failure for a call that has to wait, if this group or an ancestor needs the rank elsewhere.
std::optional<Failure> summons(const GroupHealth& health, std::uint64_t call,
                               const std::string& during);

}  // namespace coterie
