// A send, a receive or a probe, as the message engine needs it.
#pragma once

#include "engine/match_queue.hpp"
#include "engine/membership.hpp"
#include "engine/task.hpp"

namespace coterie {

// Its peer and its tag are in the summary.
struct Message : Task, List<Message>::Link {
  static constexpr bool kIsMessage = false;  // to a MatchQueue, it is a receive

  // All of a receive's data is there. It is done when this returns.
  virtual void complete() {}

  // A receive takes what has its own descriptor, but for the first byte. With none it takes
  // anything but an object, whose descriptor has only two.
  virtual bool expects(std::string_view other) const {
    if (descriptor.empty()) return other.size() > 2;
    return !other.empty() && other.substr(1) == std::string_view(descriptor).substr(1);
  }
  std::byte* received() const { return own ? own.get() : data; }

  Membership* membership = nullptr;
  Descriptors descriptor;
  std::byte* data = nullptr;  // what is sent, or the room for what is received
  std::size_t size = 0;
  bool may_be_shorter = false;  // what is received need not fill the room
  bool is_synchronous = false;  // the send ends only once a receive has matched it
  // A send that a signal may yet interrupt stops short of the step that delivers it, and says so
  // in `awaits_commit`. Its caller looks for signals, and then has the engine commit it.
  bool needs_commit = false;
  std::atomic<bool> awaits_commit = false;

  // What a receive or probe has matched.
  bool unfit = false;  // it isn't what the receive expects, and still waits
  Descriptors arrived;
  std::size_t arrived_size = 0;
  os::Memory own;  // its data, if that didn't suit the room
  std::int64_t tag = 0;
  std::uint64_t arrival = 0;  // its place among all messages that have come to this rank

  // The engine's.
  Selector selector;
  std::uint64_t order = 0;
  int rank = -1;  // of its peer in the world; -1 for anyone
  Nanos since = 0;
  std::uint64_t transfer = 0;
  std::size_t moved = 0;
  std::size_t price = 0;   // the credit spent on sending its data unasked
  bool announced = false;  // its envelope has left
};

}  // namespace coterie
