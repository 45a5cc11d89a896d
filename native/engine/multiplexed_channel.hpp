// What a group has in place of a Channel until it is busy: a share of the message engine's.
//
// That takes no descriptor, no mapping and no set-up, so such a group costs next to nothing. Each
// message costs a lock and one more copy, since it waits on the heap until its own group reads it.
#pragma once

#include "engine/messages.hpp"

namespace coterie {

// It has the methods of a Channel that the executor needs, and lends no memory.
class MultiplexedChannel {
 public:
  static constexpr bool kLends = false;
  static constexpr std::size_t kLargestPayload = Messages::kLongestDescriptor;

  // A sender can always have `depth` messages under way to each member.
  MultiplexedChannel(Messages& messages, Membership& group, std::size_t depth);

  // Every rank calls this before each call, or round of one.
  void begin_round() { ++round_; }
  // What the group's traffic has cost beyond what it would have on a channel of its own.
  Nanos overhead() const { return overhead_; }

  Channel::Room reserve(std::span<const int> to, std::size_t size);
  void fill(Channel::Room room, const std::byte* data, std::size_t size) {
    copy_bytes(room.data, data, size);
  }
  bool prefers_fill(std::size_t) const { return false; }
  void post(std::span<const int> to, const Header& header, const std::byte* payload);

  const Header* header(int member);
  const std::byte* payload(int member, std::byte* = nullptr) const {
    return routes_[member].current->payload();
  }
  void release(int member);

  // No message on it is lent or offered, so the executor never gets to these.
  bool is_local(int) const { return false; }
  bool still_lent(int) const { return true; }
  [[noreturn]] void lend(std::span<const int>, Header, Offer) { throw BadFrame(); }
  [[noreturn]] Offer offer(int) const { throw BadFrame(); }
  [[noreturn]] std::byte* reach(int, std::uint64_t, std::size_t) { throw BadFrame(); }
  void count_in_place(int, std::size_t) {}

  void flush();
  bool has_backlog() const { return !unsettled_.empty() && has_backlog_; }
  bool settled();
  void revoke();

  int awaited() const { return awaited_; }
  std::uint64_t activity() const { return activity_; }
  void note_heard(int member, std::uint64_t call) { routes_[member].heard_in = call; }
  bool has_heard(int member, std::uint64_t call) const { return routes_[member].heard_in == call; }
  bool is_cut(int member) const;
  Nanos quiet_after(int member) const;
  void arm();

 private:
  struct Route {
    Messages::Piece::Owned current;
    std::uint64_t heard_in = kNoCall;
    std::uint32_t round = 0, sent = 0, consumed = 0;  // the counts are of that round
    bool is_unsettled = false;
  };

  Route& route_to(int member);
  Messages::Peer& peer_of(int member) const { return messages_.engage(group_.ranks[member]); }
  Messages::Inbound& inbound_from(int member) const {
    return messages_.inbound_[group_.health->id][group_.ranks[member]];
  }
  // These need the message engine's lock.
  template <class Done>
  void read_until(int member, Done done);
  static bool has_unsent(const Messages::Peer& peer) {
    return !peer.pieces.empty() || !peer.notes.empty() || peer.channel.has_backlog();
  }
  void write_all(Messages::Peer& peer);

  Messages& messages_;
  Membership& group_;
  const std::uint32_t depth_;
  std::vector<Route> routes_;
  SmallVector<int, 4> unsettled_;  // the members that this round has sent to
  os::Memory scratch_;
  alignas(16) std::byte small_scratch_[64];
  std::uint32_t round_ = 0;
  int awaited_ = 0;
  bool has_backlog_ = false;
  std::uint64_t activity_ = 0;
  Nanos overhead_ = 0, nudges_again_at_ = 0;
};

}  // namespace coterie
