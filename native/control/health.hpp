// What one rank knows about a group's health. Ranks are numbered as in the world throughout.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "control/agreement.hpp"
#include "control/frame.hpp"
#include "transport/byte_stream.hpp"

namespace coterie {

// Why a rank is to blame. Python turns these into words.
enum class Cause : std::uint8_t {
  kDied,         // its process ended without a goodbye
  kVanished,     // nothing listens at its address any more
  kUnreachable,  // text: the system's reason
  kLeft,         // it closed the group; text: its last error, if any
  kGaveUp,       // it broke off a call; text: why
  kAbsent,       // it had not entered the call
  kSilent,       // it doesn't answer
  kSlow,         // it is in the call, and has not done its part
  kCalled,       // text: the call that it made
  kAborted,      // text: the reason
  kClosed,
  kRevoked,  // it closed a window, or won't serve it; text: why
  kNoDescriptors,
  kBusy,  // it is moving data, and waits for no rank that has yet to do its part
};

struct Blame {
  int rank;
  Cause cause;
  std::string text;

  void write(Frame& frame) const;
  // `last` is the last cause that the frame's topic allows.
  static Blame read(Fields& fields, int world_size, Cause last);
};

struct Failure {
  enum class Kind : std::uint8_t { kLost, kMismatch, kDeadline, kClosed };

  Kind kind;
  std::uint64_t call;  // the first collective that it breaks
  std::vector<Blame> blames;
  std::string during;  // the call in which it was noticed, in words
  Nanos timeout = 0;

  void write(Frame& frame) const;
  static Failure read(Fields& fields, int world_size);
};
using SharedFailure = std::shared_ptr<const Failure>;

constexpr std::uint64_t kNoCall = ~std::uint64_t{0};

// A collective as one rank made it.
struct CurrentCall {
  std::uint64_t call = kNoCall;
  std::uint64_t signature = 0;  // 0 if the rank refused the call's arguments
  std::uint32_t flags = 0;
  std::string text;
  int awaited = -1;  // the rank that it last had to wait for

  void write(Frame& frame) const;
  static CurrentCall read(Fields& fields);
};

// The latest from one other member.
struct Report {
  CurrentCall current;
  std::uint64_t issued = 0;     // how many collectives it had made when it last answered
  std::uint64_t completed = 0;  // and how many it had finished
  std::uint64_t entered = 0;    // and the last agreement that it had come to
  Nanos asked = 0;              // when this rank last asked,
  Nanos answered = 0;           // and which asking it last answered
};

struct Departure {
  std::uint64_t completed;  // collectives
  std::uint64_t messages;   // that it had put in the mail channel to this rank
  std::string error;
};

// The reading end of a peer's outbox, or a stream's byte stream, until the channel picks it up.
struct ChannelEnd {
  os::Mapping outbox;
  std::size_t reader = 0;
  std::unique_ptr<ByteStream> byte_stream;
};

// Frames about a group can come before this rank has made it, and after it has closed it. So a
// health record begins with whichever is first, and ends when all members have left.
// All but the atomics are guarded by the control plane's lock.
struct GroupHealth {
  explicit GroupHealth(std::uint64_t group) : id(group) {}

  void note_refusal(std::uint64_t call, int rank, const std::string& text);

  const std::uint64_t id;
  std::vector<int> members;  // empty until this rank makes the group
  bool closed = false;
  std::string last_error;

  std::atomic<std::uint64_t> issued = 0, completed = 0;
  std::atomic<std::uint64_t> broken_from = kNoCall;
  SharedFailure failure;
  SharedFailure ending;  // an abort or close, which fails messages as well

  // Published only by a call that is stuck, since no other needs explaining.
  CurrentCall current;
  std::map<int, Report> reports;
  std::map<std::uint64_t, std::map<int, std::string>> refusals;  // by call, then rank
  std::map<int, Departure> departures;
  std::set<int> missed;  // members that were gone when a call needed them
  Agreement agreement;

  std::map<int, ChannelEnd> endpoints;
  std::set<int> dialed;
};

}  // namespace coterie
