// The `flags` word of a collective's headers, which each rank merges with all that it receives.
// Every rank hears from all others before it finishes, at first or second hand, so all end with the
// same flags at no cost in messages.
#pragma once

#include <cstdint>

namespace coterie::agreed_flags {

// Python's numbers have no fixed dtype. They travel as int64 or float64, just as arrays do, and
// these tell whether that gave what Python would. If not, the call's exact part runs: see
// coterie/_calls/numbers.py.
constexpr std::uint32_t kNumbers = 1;      // every rank so far has passed Python's numbers
constexpr std::uint32_t kMixed = 2;        // some ranks' hashes differ
constexpr std::uint32_t kMayOverflow = 4;  // some rank's integers are large
// A group gets a channel of its own after a call in which some rank wants one and none objects.
constexpr std::uint32_t kWantsChannel = 8, kRefusesChannel = 16;
// Some block is too long for a bundle: see coterie/_plans/bundles.py.
constexpr std::uint32_t kLarge = 32;
// Of what must agree, or 0 on a rank that doesn't know.
constexpr std::uint32_t kHash = ~63u;

constexpr std::uint32_t of_hash(std::uint64_t hash) {
  const std::uint32_t bits = hash >> 32 & kHash;
  return bits ? bits : kHash;
}

// Returns false if the two ranks disagree.
inline bool merge(std::uint32_t& own, std::uint32_t theirs) {
  if (!(own & kHash)) own |= theirs & kHash;
  if ((theirs & kHash) && ((own ^ theirs) & kHash)) own |= kMixed;
  own |= theirs & (kMixed | kMayOverflow | kWantsChannel | kRefusesChannel | kLarge);
  if (!(theirs & kNumbers)) own &= ~kNumbers;
  return (own & kNumbers) || !(own & kMixed);
}

inline bool needs_exact_part(std::uint32_t flags) {
  return (flags & kNumbers) && (flags & (kMixed | kMayOverflow));
}

inline bool opens_channel(std::uint32_t flags) {
  return (flags & (kWantsChannel | kRefusesChannel)) == kWantsChannel;
}

}  // namespace coterie::agreed_flags
