// The channel between an origin and a target. Requests go one way and replies the other. An origin
// takes every reply without sending anything, so the two can't block each other.
#pragma once

#include <bit>

#include "engine/channel.hpp"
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
  static constexpr std::size_t kDepth = 256;

  RmaChannel(ControlPlane& control, int rank, bool as_origin)
      : control_(control),
        rank_(rank),
        ring_(control.peer(rank).local
                  ? std::clamp<std::size_t>(std::bit_floor((8u << 20) / control.size()), 256 << 10,
                                            1 << 20)
                  : 1 << 20),
        far_bell_(as_origin ? Doorbell::kTarget : Doorbell::kOrigin),
        channel_(control, health(control, (control.rank() < rank) == as_origin), {rank},
                 {kDepth, ring_}, &traffic_) {
    channel_.set_bells(as_origin ? Doorbell::kOrigin : Doorbell::kTarget, far_bell_);
  }

  // The most data in one message. It is the same at both ends.
  std::size_t chunk() const { return ring_ / 4; }

  // Where to put a payload, or null if it must wait. What a socket doesn't take costs a copy, so
  // nothing is added to that.
  std::byte* reserve(std::size_t size) {
    channel_.open();
    room_ = channel_.has_backlog() ? Channel::Room() : channel_.reserve(kPeer, size);
    wants_room_ |= !room_.data;
    return room_.data;
  }
  // After `reserve`. The payload is in that room, or anywhere else.
  void post(const Header& header, const std::byte* payload) {
    if (room_.needed && payload != room_.data) {
      channel_.fill(room_, std::exchange(payload, room_.data), header.size);
    }
    channel_.post(kPeer, header, payload);
    if (!channel_.is_local(0)) return;
    // An idle target sleeps with no tick, so the look for a sleeper must not pass the post.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    const Doorbell& doorbell = *control_.peer(rank_).doorbell;
    if (doorbell.has_sleeper(far_bell_)) doorbell.ring(far_bell_);
    has_posted_ = true;
  }
  // A target whose own caller has just been serving it doesn't ask to be rung, and its service
  // thread naps instead. So an origin that has stalled for `patience` on a message that is still
  // unread wakes that thread anyway, once.
  void wake_if_unread(Nanos patience) {
    if (std::exchange(has_posted_, false)) stalled_since_ = os::now();
    if (!stalled_since_ || os::now() - stalled_since_ < patience) return;
    stalled_since_ = 0;
    if (!channel_.has_read_all(0)) os::raise_event(*control_.peer(rank_).doorbell->event());
  }
  bool send(const Header& header, const void* payload = nullptr) {
    if (!reserve(header.size)) return false;
    post(header, payload ? static_cast<const std::byte*>(payload) : room_.data);
    return true;
  }

  // Starts a pass of the engine. Whoever still needs room then calls `reserve` again.
  void flush() { wants_room_ = false, channel_.flush(); }
  bool is_stuck() const { return wants_room_ || channel_.has_backlog(); }
  void arm(bool reading) { channel_.arm(reading ? 0 : -1, is_stuck()); }
  bool delivered() { return channel_.delivered(); }
  std::uint64_t activity() const { return channel_.activity(); }

  const Header* header() { return channel_.header(0); }
  const std::byte* payload(std::byte* into = nullptr) { return channel_.payload(0, into); }
  void release() { channel_.release(0); }

 private:
  static constexpr int kPeer[] = {0};

  static std::shared_ptr<GroupHealth> health(ControlPlane& control, bool upward) {
    std::lock_guard lock(control.mutex);
    return control.health(upward ? kUpwardChannel : kDownwardChannel);
  }

  ControlPlane& control_;
  const int rank_;
  const std::size_t ring_;
  const std::uint32_t far_bell_;
  PeerTraffic traffic_;
  Channel channel_;
  Channel::Room room_;
  bool wants_room_ = false;
  bool has_posted_ = false;  // to a local rank
  Nanos stalled_since_ = 0;
};

}  // namespace coterie::rma
