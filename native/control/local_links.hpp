// How a rank reaches the others on its host, with as few descriptors for 256 of them as for one.
//
// Frames go through rings in the sender's segment (transport/rank_segment.hpp). The sender raises a
// flag in the reader's, and wakes its service thread with an empty datagram. A frame that passes
// descriptors takes a connection of its own, which waits in the reader's listening queue. So
// neither kind needs the reader to be running, and both outlive their sender.
//
// Each rank has a control link to the next one that lives, only to see its end, and then tells all.
// In case that rank is frozen, each also patrols: it looks whether the next ranks' sockets are
// still there, up to the first rank that patrols too.
#pragma once

#include <map>
#include <set>

#include "control/frame.hpp"
#include "control/spare_descriptors.hpp"
#include "transport/rank_segment.hpp"
#include "transport/tls.hpp"

namespace coterie {

// Unless it says otherwise, all of it needs the control plane's lock. Nothing in it blocks.
class LocalLinks {
 public:
  class Owner {
   public:
    virtual void on_frame(int peer, Fields fields, std::deque<os::Fd>& passed) = 0;
    // After all of that rank's frames. `trouble` is empty if it is gone, and not just unreadable.
    virtual void on_local_end(int peer, const std::string& trouble) = 0;

   protected:
    ~Owner() = default;
  };

  static constexpr std::uint64_t kTag = ~std::uint64_t{0} - 1;  // for the poller

  // A peer with a Unix address is local. It takes the two sockets that are its own out of
  // `sockets`.
  LocalLinks(Owner& owner, os::Poller& poller, SpareDescriptors& spares, int rank,
             const tls::Key& key, const std::vector<os::Address>& addresses,
             std::vector<os::Fd>& sockets);

  // These need no lock.
  int size() const { return peers_.size(); }
  int own_index() const { return indices_[rank_]; }
  int rank_at(int index) const { return peers_[index].rank; }
  const shm::RankSegment& own() const { return *peers_[own_index()].segment; }
  const os::SharedFd& own_descriptor() const { return descriptor_; }
  const os::Fd& event() const { return *event_; }

  // Null until its hello has come. It then stays until `hang_up`.
  const shm::RankSegment* segment(int rank) const { return peers_[indices_[rank]].segment.get(); }
  // Its process id, or 0 if its memory can't be read from here. It needs no lock once a channel has
  // had a message from that rank.
  int readable_process(int rank) const;
  void on_hello(int rank, const os::Fd& segment);

  // Returns how many of the bytes it took.
  std::size_t write(int rank, os::Bytes bytes);
  // Such frames to a rank arrive in order, and before those that are written once they have left.
  void pass(int rank, const Frame& frame);
  bool has_unpassed(int rank) const { return unpassed_.contains(rank); }

  // When the poller gives `kTag`, and at any other time.
  void receive();
  // The next rank that is not known to have ended, which may be this one.
  int next_living() const;
  // A control link to that rank has ended. `is_certain` unless it never came about.
  void on_link_end(int rank, bool is_certain);
  // Returns when it wants to be called again.
  Nanos tend(Nanos now);
  void hang_up();

 private:
  struct Peer {
    int rank;
    std::string name;
    std::unique_ptr<shm::RankSegment> segment{};
    int process = 0;
    std::string input{};
    bool has_ended = false, is_unreadable = false;
  };

  Peer& peer_of(int rank) { return peers_[indices_[rank]]; }
  void call_on(const Peer& peer, shm::RankSegment::Flag flag, int index) const;
  bool try_to_pass(const Peer& peer, const Frame& frame);
  bool take_passed();
  void take_one_passed();
  template <class Read>
  void read_from(Peer& peer, Read read);
  void end(Peer& peer);
  void patrol(Nanos now);

  Owner& owner_;
  os::Poller& poller_;
  SpareDescriptors& spares_;
  const int rank_;
  const std::string key_;
  std::vector<int> indices_;  // by rank
  std::vector<Peer> peers_;   // by index, this rank too
  const os::SharedFd event_ = os::make_event();
  os::SharedFd descriptor_;
  std::uint64_t mark_;

  // A rank that is alone on its host has none of these.
  os::SharedFd wake_socket_;
  os::Fd probe_socket_, listener_;
  std::optional<os::Poller> arrivals_;  // at the listener: `accept` can't tell without a descriptor
  os::Fd accepted_;                     // whose descriptors there was no room for

  std::map<int, std::deque<Frame>> unpassed_;  // by rank
  std::set<int> unread_, ending_;              // indices
  Nanos retry_at_ = kNever, patrol_at_ = kNever;
};

}  // namespace coterie
