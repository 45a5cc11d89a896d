// Ordered message channels to a set of ranks, each over the best transport that reaches it.
// This is all that the executor and the message engine know of transports.
#pragma once

#include "control/control_plane.hpp"
#include "transport/shm.hpp"
#include "transport/stores.hpp"
#include "transport/tcp.hpp"

namespace coterie {

// A count that one thread at a time adds to, and any may read.
class Counter {
 public:
  void operator+=(std::uint64_t n) { value_.store(get() + n, std::memory_order_relaxed); }
  std::uint64_t get() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> value_ = 0;
};

struct PeerTraffic {
  Counter sent, received;
};

// Used by one thread at a time. Members are numbered by their place in `ranks`, and this rank's
// channel to itself is one like any other. No method blocks: one that can't go on returns null
// and leaves the member that it needs in `awaited()`.
class Channel {
 public:
  // What a sender can have under way: `depth` messages to each member, `bytes` to all of them.
  // Pair buffers of `pair_buffer_bytes` come on top of that.
  struct Capacity {
    std::size_t depth, bytes, pair_buffer_bytes = 0;
  };
  // Where to put a payload. Unless it is `needed` there, `post` takes it from anywhere.
  struct Room {
    std::byte* data = nullptr;
    bool needed = false;
  };

  Channel(ControlPlane& control, std::shared_ptr<GroupHealth> health, const std::vector<int>& ranks,
          Capacity capacity, PeerTraffic* traffic);

  static constexpr bool kLends = true;

  // Makes the outbox, and hands it to the local members. Comes before the first send.
  void open();
  bool is_open() const { return outbox_.has_value(); }
  // Has `header` and `settled` try a few more times before they give up. A message that is a
  // moment late is then seen sooner than through the wait routine and the executor. An eager
  // channel also expects to write soon to each member that it has heard from. It must be open.
  void be_eager(bool eager) { polls_ = eager ? 32 : 1; }
  // For a channel whose ends are different engines: what rings here, and what at the other end.
  void set_bells(std::uint32_t own, std::uint32_t theirs) {
    own_bell_ = own, post_bell_ = bell_ = theirs;
  }
  // For a caller that rings by itself after each `post`.
  void mute_posts() { post_bell_ = 0; }
  bool is_local(int member) const { return routes_[member].local; }
  // A local member's, once there has been room for it or a message from it.
  const shm::RankSegment& segment(int member) const { return *routes_[member].segment; }
  bool has_inbox(int member) const { return static_cast<bool>(routes_[member].inbox); }
  bool has_pair_buffer(int member, std::size_t size) const {
    return routes_[member].pair_buffers.next(size);
  }

  // Before a call that sends about `size` bytes. It may then have to wait for room until earlier
  // calls' messages are read, but those need nothing more of this rank.
  void expect_to_send(std::size_t size, std::size_t lap) { outbox_->rewind(size, lap); }
  // Room for a message to all of `to`. Nothing is used up until `post`.
  Room reserve(std::span<const int> to, std::size_t size) {
    bool shared = false;
    for (const int member : to) {
      Route& route = routes_[member];
      shared |= route.local;
      if (route.doorbell && outbox_->has_slot(route.reader)) [[likely]]
        continue;
      if (!admit(member, size)) return {};
    }
    if (size <= shm::kInlineBytes) return {scratch_, false};
    if (to.size() == 1) {
      if ((pair_buffer_ = routes_[to[0]].pair_buffers.next(size))) return {pair_buffer_, true};
    }
    pair_buffer_ = nullptr;
    std::byte* const data = outbox_->reserve(size);
    if (!data) block(readers_[outbox_->slowest()], true);
    return {data, shared};
  }
  void fill(Room room, const std::byte* data, std::size_t size) {
    room.data == pair_buffer_ ? copy_bytes(pair_buffer_, data, size)
                              : stores_.copy(room.data, data, size);
  }
  // Whether it pays to compute a payload elsewhere and `fill` the room from there.
  bool prefers_fill(std::size_t size) const {
    return !pair_buffer_ && size >= shm::Stores::kLeastStreamed;
  }
  // `header.size` bytes at `payload`, which is the room if that was needed.
  void post(std::span<const int> to, const Header& header, const std::byte* payload) {
    const std::size_t size = header.size;
    Header local = header;
    std::uint64_t place = 0;
    const bool is_inline = size <= shm::kInlineBytes;
    if (!is_inline) {
      local.location = pair_buffer_ ? Location::kPairBuffer : Location::kRing;
      place = pair_buffer_ ? routes_[to[0]].pair_buffers.hand_over() : outbox_->reserved_offset();
    }
    bool shared = false;
    for (const int member : to) {
      traffic_[member].sent += size;
      if (!routes_[member].local) [[unlikely]] {
        post_stream(member, header, payload);
        continue;
      }
      shared = true;
      is_inline ? post_local(member, local, payload, size)
                : post_local(member, local, &place, sizeof place);
    }
    if (shared && local.location == Location::kRing) outbox_->commit(size);
    if (wants_room_) [[unlikely]]
      outbox_->want_room(wants_room_ = false);
  }
  // Sends local members the arena offsets of shared memory instead of a copy. Needs room of size 0.
  void lend(std::span<const int> to, Header header, Offer where);

  // The next message from a member stays in place until `release`.
  const Header* header(int member) {
    Route& route = routes_[member];
    if (route.inbox) [[likely]] {
      if ((route.slot = route.inbox.peek(polls_))) return &route.slot->header;
      block(member, false);
      return nullptr;
    }
    return slow_header(member);
  }
  // After `header`: the message behind that one is about to be read too.
  void expect_another(int member) const {
    if (routes_[member].local) routes_[member].inbox.prefetch_second();
  }
  // After `header`. `into` is where the caller would copy it, and may be what it gets back.
  const std::byte* payload(int member, std::byte* into = nullptr) {
    Route& route = routes_[member];
    if (route.local) [[likely]] {
      const Location location = route.slot->header.location;
      if (location == Location::kInline) return route.slot->payload;
      if (location == Location::kPairBuffer) return route.pair_buffers.at(place(route));
      if (location == Location::kRing) return route.inbox.ring() + place(route);
    }
    return slow_payload(member, into);
  }
  // After `header`, for an offer.
  Offer offer(int member) const;
  std::byte* reach(int member, std::uint64_t offset, std::size_t size) {
    return routes_[member].arena->at(offset, size);
  }
  void count_in_place(int member, std::size_t size) {
    traffic_[member].sent += size;
    traffic_[member].received += size;
  }
  // Whether what was just read of a member's lent memory counts.
  bool still_lent(int member);
  // A payload in a pair buffer stays readable after this, until the next `reserve` for that member,
  // which gets the same pair buffer.
  void release(int member) {
    Route& route = routes_[member];
    if (!route.local) return release_stream(member);
    traffic_[member].received += route.slot->header.size;
    if (route.slot->header.location == Location::kPairBuffer) route.pair_buffers.take(place(route));
    route.inbox.release();
    if (polls_ > 1) outbox_->claim_slots(route.reader);
    if (route.doorbell->has_sleeper(bell_) && route.inbox.writer_wants_room()) [[unlikely]] {
      route.doorbell->ring(bell_);
    }
  }

  // Pushes out what the byte streams have not taken yet.
  void flush();
  bool has_backlog() const { return backlog_ > 0; }
  // Whether everything sent would outlive this process, and everything lent has come back.
  bool settled() { return (!backlog_ && !unsettled_) || slow_settled(); }
  // Whether the other hosts have it too, so that closing the sockets can't lose it.
  bool delivered();
  // Whether a local member has read all that was posted to it. The channel must be open.
  bool has_read_all(int member) { return outbox_->all_released(routes_[member].reader); }
  void revoke() { outbox_->revoke(); }

  int awaited() const { return awaited_; }
  // Grows when bytes move within a message.
  std::uint64_t activity() const { return activity_; }
  // A member that has sent something in a collective has entered it, even if it no longer answers.
  void note_heard(int member, std::uint64_t call) { routes_[member].heard_in = call; }
  bool has_heard(int member, std::uint64_t call) const { return routes_[member].heard_in == call; }
  // Whether a member's stream has ended under it.
  bool is_cut(int member) const;
  // How long after a member's process has ended its last message can be taken to be here.
  Nanos quiet_after(int member) const;
  // Arranges for the doorbell to ring for a message from `sender`, if not -1, and for room.
  void arm(int sender, bool for_room);
  void arm() { arm(awaits_room_ ? -1 : awaited_, awaits_room_); }

 private:
  struct Route {
    shm::Inbox inbox;
    const shm::Slot* slot = nullptr;
    const Doorbell* doorbell = nullptr;
    std::size_t reader = 0;  // the member's place in this rank's outbox
    std::uint64_t heard_in = kNoCall;
    bool local = false;
    bool on_loan = false;
    bool requested = false;
    bool fragile = false;    // its byte stream is
    bool in_flight = false;  // on a fragile byte stream, as far as is known
    bool reported = false;
    int rank = 0;
    shm::PairBuffers pair_buffers;
    const shm::RankSegment* segment = nullptr;
    ArenaView* arena = nullptr;
    os::Mapping mapping;
    std::unique_ptr<tcp::Stream> stream;
    std::uint64_t news = 0;
  };

  void block(int member, bool for_room) { awaited_ = member, awaits_room_ = for_room; }
  // What a local message has behind its header instead of its payload.
  static std::uint64_t place(const Route& route) {
    std::uint64_t place;
    std::memcpy(&place, route.slot->payload, sizeof place);
    return place;
  }
  void post_local(int member, const Header& header, const void* trailer, std::size_t length) {
    const Route& route = routes_[member];
    outbox_->post(route.reader, header, trailer, length);
    if (route.doorbell->has_sleeper(post_bell_)) [[unlikely]]
      route.doorbell->ring(post_bell_);
  }
  void make_outbox();
  void attach(int member);
  // Inlined, these would crowd the registers of a small call on shared memory.
  [[gnu::noinline]] bool admit(int member, std::size_t size);
  [[gnu::noinline]] void post_stream(int member, Header header, const std::byte* payload);
  [[gnu::noinline]] const Header* slow_header(int member);
  [[gnu::noinline]] const std::byte* slow_payload(int member, std::byte* into);
  [[gnu::noinline]] void release_stream(int member);
  [[gnu::noinline]] bool slow_settled();
  void report_trouble(Route& route);
  template <class Use>
  auto with_stream(int member, Use use);

  ControlPlane& control_;
  const std::shared_ptr<GroupHealth> health_;
  const Capacity capacity_;
  std::uint32_t bell_, own_bell_ = bell_, post_bell_ = bell_;
  PeerTraffic* const traffic_;
  std::vector<Route> routes_;
  std::vector<int> readers_;
  std::optional<shm::Outbox> outbox_;
  shm::Stores stores_;
  std::byte* pair_buffer_ =
      nullptr;  // the last room that was too large for a slot, if it was a pair buffer
  alignas(64) std::byte scratch_[shm::kInlineBytes] = {};

  int polls_ = 1;
  int awaited_ = 0;
  bool awaits_room_ = false;
  bool wants_room_ = false;
  bool unsettled_ = false;  // some route may be on loan or in flight
  std::size_t backlog_ = 0;
  std::uint64_t activity_ = 0;
};

}  // namespace coterie
