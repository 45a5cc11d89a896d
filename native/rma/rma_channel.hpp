// The channel between an origin and a target. Requests go one way and replies the other. An origin
// takes every reply without sending anything, so the two can't block each other.
#pragma once

#include "engine/pair_channel.hpp"
#include "rma/memory.hpp"

namespace coterie::rma {

// A header's `flags`. For windows, `signature` is the window and `call` the last request's number.
// For values, `call` is the reader's ticket.
enum MessageKind : std::uint32_t {
  kChain,    // `total` entries, and then their data
  kStore,    // one write, at offset `total`
  kFetch,    // for a name in group `signature`
  kReceipt,  // the fetch has returned the value
  kCancel,   // it never will
  // The replies.
  kDone,     // what the requests read
  kRefusal,  // why, in words
  kPart,     // more of a part of `total` bytes; `signature` counts the parts after it
  kRetract,  // the value was withdrawn
  kWantsReply = 1 << 8,
};

struct alignas(16) Entry {
  std::uint64_t offset;
  std::uint32_t size;
  Verb verb;
  Op op;

  std::size_t sent() const {
    return verb == Verb::kRead ? 0 : is_atomic(verb) ? std::size_t{2} * size : size;
  }
  // Each entry's data is aligned for any type.
  std::size_t room() const { return round_up(sent(), alignof(Entry)); }
  std::size_t returned() const { return verb == Verb::kRead || is_atomic(verb) ? size : 0; }
};

class RmaChannel {
 public:
  static constexpr std::size_t kDepth = PairChannel::kMostSlots;

  RmaChannel(PairChannels& all, int rank) : channel_(all, rank) {}

  // The most data in one message. It is the same at both ends.
  std::size_t chunk() const { return channel_.chunk(); }

  // Where to put a payload, or null if it must wait. What a socket doesn't take costs a copy, so
  // nothing is added to that.
  std::byte* reserve(std::size_t size) {
    channel_.open();
    room_ = channel_.has_backlog() ? Channel::Room() : channel_.reserve(size);
    wants_room_ |= !room_.data;
    return room_.data;
  }
  // After `reserve`. The payload is in that room, or anywhere else.
  void post(const Header& header, const std::byte* payload) {
    if (room_.needed && payload != room_.data) {
      channel_.fill(room_, std::exchange(payload, room_.data), header.size);
    }
    channel_.post(header, payload);
    has_posted_ = channel_.is_local();
  }
  // A target whose own caller has just been serving it doesn't ask to be rung, and its service
  // thread naps instead. So an origin that has stalled for `patience` on a message that is still
  // unread wakes that thread anyway, once.
  void wake_if_unread(Nanos patience) {
    if (std::exchange(has_posted_, false)) stalled_since_ = os::now();
    if (!stalled_since_ || os::now() - stalled_since_ < patience) return;
    stalled_since_ = 0;
    if (!channel_.has_read_all()) channel_.wake_service();
  }
  bool send(const Header& header, const void* payload = nullptr) {
    if (!reserve(header.size)) return false;
    post(header, payload ? static_cast<const std::byte*>(payload) : room_.data);
    return true;
  }

  // Starts a pass of the engine. Whoever still needs room then calls `reserve` again.
  void flush() { wants_room_ = false, channel_.flush(); }
  bool is_stuck() const { return wants_room_ || channel_.has_backlog(); }
  void arm(bool reading) { channel_.arm(reading, is_stuck()); }
  bool delivered() { return channel_.delivered(); }
  std::uint64_t activity() const { return channel_.activity(); }

  const Header* header() { return channel_.header(); }
  const std::byte* payload(std::byte* into = nullptr) { return channel_.payload(into); }
  void release() { channel_.release(); }
  bool is_quiet() const { return channel_.is_quiet(); }
  void give_up() { channel_.give_up(); }

 private:
  PairChannel channel_;
  Channel::Room room_;
  bool wants_room_ = false;
  bool has_posted_ = false;  // to a local rank
  Nanos stalled_since_ = 0;
};

}  // namespace coterie::rma
