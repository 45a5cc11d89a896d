// The `form` word of a collective's headers, which each rank merges with all that it receives.
// Every rank hears from all others before it finishes, at first or second hand, so all end with the
// same flags at no cost in messages.
//
// Python's numbers have no fixed dtype. They travel as int64 or float64, just as arrays do, and the
// flags tell whether that gave what Python would. If not, the call's last part runs: see
// coterie/_calls/numbers.py.
#pragma once

#include "engine/task.hpp"

namespace coterie::agreed_form {

constexpr std::uint32_t kNumbers = 1;      // every rank so far has passed Python's numbers
constexpr std::uint32_t kMixed = 2;        // some ranks' hashes differ
constexpr std::uint32_t kMayOverflow = 4;  // some rank's integers are large
constexpr std::uint32_t kHash = ~7u;       // of what must agree, or 0 on a rank that doesn't know

inline std::uint32_t of(const Task& task) {
  return task.recipe().form | task.parts.back().recipe->number_flags;
}

// Returns false if the two ranks disagree.
inline bool merge(std::uint32_t& own, std::uint32_t theirs) {
  if (!(own & kHash)) own |= theirs & kHash;
  if ((theirs & kHash) && ((own ^ theirs) & kHash)) own |= kMixed;
  own |= theirs & (kMixed | kMayOverflow);
  if (!(theirs & kNumbers)) own &= ~kNumbers;
  return (own & kNumbers) || !(own & kMixed);
}

inline bool needs_exact_part(std::uint32_t form) {
  return (form & kNumbers) && (form & (kMixed | kMayOverflow));
}

}  // namespace coterie::agreed_form
