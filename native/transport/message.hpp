// What every transport carries: ordered messages, each a header and a payload.
#pragma once

#include <cstddef>
#include <cstdint>

namespace coterie {

// Ranks with different versions refuse each other when they meet.
constexpr std::uint32_t kProtocolVersion = 5;

// Counts of 32 bits start just short of where they wrap, so that every run shows that they can.
constexpr std::uint32_t kFirstCount = -256u;

// Where a message's payload is.
enum class Location : std::uint32_t {
  kInline,      // right behind the header
  kRing,        // in the sender's ring, at the offset behind the header
  kPairBuffer,  // in one of the pair's pair buffers, whose number is behind the header
  kLent,        // in one of the sender's shared arrays, at the arena offset behind the header
  kOffer,       // nowhere: an Offer lies behind the header
};

struct Header {
  std::uint32_t call;       // the collective's sequence number, from kFirstCount
  std::uint32_t flags;      // a hash of what only some ranks may know about the call, or 0
  std::uint64_t signature;  // a hash of what all ranks must agree on
  std::uint64_t total;      // the length of the block that this is a chunk of
  std::uint32_t size : 24;  // the length of the payload
  Location location : 8;
  std::uint32_t stamp;  // the transport's: a ready flag, or the length of a gap
};
static_assert(sizeof(Header) == 32);

// The arena offsets of a rank's input and output, for its peers to work on in place.
struct Offer {
  std::uint64_t in, out;
};

constexpr std::size_t kLargestPayload = 4 << 20;

}  // namespace coterie
