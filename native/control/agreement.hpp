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

class ControlPlane;
struct Failure;
struct GroupHealth;

// Guarded by the control plane's lock.
struct Agreement {
  enum class Matter : std::uint8_t {
    kNote,      // an agreement's number, and a text that only Python reads
    kDecision,  // the same, from a rank that has left that agreement
    kSummons,   // an agreement's number, and the Failure for calls that keep the reader from it
    kEviction,  // the Failure for all calls of the reader, which the others have left out
  };

  struct Note {
    int from;
    std::uint64_t number;
    bool is_decision;
    std::string text;
  };

  std::shared_ptr<const GroupHealth> parent;  // of a subgroup
  std::vector<Note> notes;
  std::uint64_t entered = 0, summoned_to = 0;  // agreements count from 1
  // The last one that this rank has left. Its service thread answers notes for it with `decision`.
  std::uint64_t concluded = 0;
  std::string decision;
  // What this rank's waiting calls fail with, while a peer waits for it in an agreement.
  std::shared_ptr<const Failure> summons;
  bool evicted = false;
};

// These need the control plane's lock.
Frame agreement_frame(const GroupHealth& health, Agreement::Matter matter);
Frame summons_frame(const GroupHealth& health);
void hear_agreement(ControlPlane& control, GroupHealth& health, int from, Fields& fields);
// Keeps a note for Python, or answers it if this rank has left that agreement.
void take_note(ControlPlane& control, GroupHealth& health, Agreement::Note note);

// The failure for a call that has to wait, if this group or an ancestor needs the rank elsewhere.
std::optional<Failure> summons(const GroupHealth& health, std::uint64_t call,
                               const std::string& during);

}  // namespace coterie
