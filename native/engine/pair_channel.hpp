// A channel to one rank, for the engines that have one to each: messages and one-sided calls.
//
// A ring for each pair would make a rank's memory grow with the ranks on its host. So a pair has
// only slots, and longer payloads lie in a pool that all of an engine's channels share. No channel
// ever waits for another's reader: with none of the pool, it keeps a payload on the heap and sends
// it in pieces, through the slots if it must.
#pragma once

#include "engine/channel.hpp"
#include "os/free_list.hpp"
#include "os/rank_set.hpp"

namespace coterie {

class PairChannel;

// What one engine's channels have in common. It must outlive them, and needs the same lock.
class PairChannels {
 public:
  enum Role { kMessages, kOrigin, kTarget };

  PairChannels(ControlPlane& control, Role role);

  // Gives the ranks whose channels may have a message, without reading the others'. Such a channel
  // must then be read until it `is_quiet`. Not for an origin, which knows whom it waits for.
  template <class Visit>
  void find_senders(Visit visit) {
    if (news_ != control_.news()) find_streams();
    for (const int rank : polled_) visit(rank);
    if (pool_.empty()) return;
    local_.own().take(
        role_ == kMessages ? shm::RankSegment::kSentMessages : shm::RankSegment::kSentRequests,
        [&](int index) { visit(local_.rank_at(index)); });
  }
  // Those whose readers have yet to let go of some of the pool.
  std::vector<int> holders() const;

 private:
  friend class PairChannel;

  std::uint64_t id_for(int rank) const;
  void find_streams();

  ControlPlane& control_;
  const LocalLinks& local_;
  const Role role_;
  const std::span<std::byte> pool_;
  bool is_reserved_ = false;
  FreeList free_;
  std::size_t room_;  // of the pool
  std::vector<PairChannel*> holders_;
  std::size_t turn_ = 0;     // among the holders
  std::vector<int> polled_;  // the ranks that raise no flag
  std::uint64_t news_ = 0;
  std::size_t dialed_ = 0;
};

// Its methods mean what a Channel's do.
class PairChannel {
 public:
  static constexpr std::size_t kMostSlots = 256;

  PairChannel(PairChannels& all, int rank);
  PairChannel(const PairChannel&) = delete;

  void open();
  bool is_open() const { return channel_.is_open(); }
  bool is_local() const { return channel_.is_local(0); }
  // The most data for one message. It is the same at both ends.
  std::size_t chunk() const { return chunk_; }
  // The same, or less while many channels share the pool.
  std::size_t fair_chunk() const;

  Channel::Room reserve(std::size_t size) {
    source_ = Source::kChannel;
    if (!is_pooled_) return channel_.reserve(kPeer, size);
    return reserve_pooled(size);
  }
  void fill(Channel::Room room, const std::byte* data, std::size_t size) {
    source_ == Source::kHeap ? copy_bytes(room.data, data, size) : channel_.fill(room, data, size);
  }
  void post(const Header& header, const std::byte* payload) {
    source_ == Source::kChannel ? channel_.post(kPeer, header, payload) : post_pooled(header);
    if (rings_itself_) ring();
  }

  const Header* header() {
    if (is_pooled_) return pooled_header();
    return channel_.header(0);
  }
  const std::byte* payload(std::byte* into = nullptr) {
    return arrived_ ? arrived_ : channel_.payload(0, into);
  }
  void release() {
    ++received_;
    arrived_ ? release_pooled() : channel_.release(0);
  }
  // After `header` has given nothing: whether `find_senders` will tell of the next message.
  bool is_quiet() const { return !is_pooled_ || channel_.has_inbox(0); }

  void flush() { spilled_ ? send_pieces() : channel_.flush(); }
  bool has_backlog() const { return spilled_ || channel_.has_backlog(); }
  bool settled() { return !spilled_ && channel_.settled(); }
  bool delivered() { return !spilled_ && channel_.delivered(); }
  bool has_read_all() { return channel_.has_read_all(0); }
  // Whether it has had to do without the pool, and still does.
  bool is_short_of_pool() const { return spilled_ && blocks_.empty(); }
  // Takes back what waits for a rank that has ended. Needs the control plane's lock.
  void give_up();
  void wake_service() const { channel_.segment(0).doorbell().wake_service(); }

  std::uint64_t activity() const { return activity_ + channel_.activity(); }
  std::uint64_t received() const { return received_; }
  bool is_cut() const { return channel_.is_cut(0); }
  Nanos quiet_after() const { return channel_.quiet_after(0); }
  void arm(bool reading, bool for_room) { channel_.arm(reading ? 0 : -1, for_room); }

 private:
  friend class PairChannels;

  static constexpr int kPeer[] = {0};

  enum class Source { kChannel, kPool, kHeap };  // of the last room
  // A part of the pool: a line that its reader marks when it has let go, and then a payload.
  struct Block {
    std::uint64_t offset, size;
  };

  PairChannel(PairChannels& all, int rank, int local_size);
  Channel::Room reserve_pooled(std::size_t size);
  std::byte* find_block(std::size_t size);
  void post_block(Header header);
  void post_pooled(const Header& header);
  void send_pieces();
  void reclaim(bool all = false);
  void ring();
  const Header* pooled_header();
  std::span<std::byte> payload_in_pool();
  void release_slot();
  void release_pooled();

  PairChannels& all_;
  const int rank_;
  const bool is_pooled_, rings_itself_;
  const std::size_t chunk_;
  const std::uint32_t far_bell_;
  PeerTraffic traffic_;
  Channel channel_;
  std::uint64_t activity_ = 0, received_ = 0;

  Source source_ = Source::kChannel;
  Block found_{};
  std::deque<Block> blocks_;  // oldest first
  std::size_t held_ = 0;
  os::Memory heap_room_, spilled_;
  std::span<const std::byte> unsent_;  // of the spilled payload

  Header current_{};                    // of a message that came in the pool or in pieces,
  const std::byte* arrived_ = nullptr;  // and its payload, once that is all there
  std::byte* in_pool_ = nullptr;        // the payload that the next slot points to
  os::Memory joined_;
  std::span<std::byte> missing_;  // of the joined payload
};

}  // namespace coterie
