// A rank's connections: it dials and accepts them, and carries control frames on them.
//
// Each begins with a TLS handshake, under a key that is this world's alone. A control link over TCP
// stays encrypted, and so does a channel's stream unless its address is trusted. Frames to a rank
// on this host need no connection, and go through local_links.hpp.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "control/local_links.hpp"
#include "control/status_server.hpp"
#include "transport/verbs/upgrade.hpp"

namespace coterie {

// How a connection, or the attempt to make one, ended.
enum class Ending { kHungUp, kRefused, kUnreachable, kAltered };

// Not thread-safe: the control plane calls it under its lock. Nothing in it blocks.
class Connections {
 public:
  // Poller tags from here up are the connection manager's.
  static constexpr std::uint64_t kFirstTag = std::uint64_t{1} << 32;

  class Owner : public LocalLinks::Owner {
   public:
    // A proven connection that is for a channel's data and not for control frames.
    virtual void on_stream(int peer, std::uint64_t channel,
                           std::unique_ptr<ByteStream> byte_stream) = 0;
    // A rank on another host has opened a control link.
    virtual void on_accepted(int peer) = 0;
    virtual void on_ending(int peer, Ending ending, const std::string& detail) = 0;
    // `tend` has work that it didn't have when it was last called.
    virtual void on_chore() = 0;

   protected:
    ~Owner() = default;
  };

  Connections(Owner& owner, os::Poller& poller, SpareDescriptors& spares, LocalLinks& local_links,
              int rank, const tls::Key& key, std::vector<os::Address> addresses,
              std::vector<os::Fd> listeners, verbs::Fabric fabric);

  const verbs::Fabric& fabric() const { return fabric_; }

  // Frames to a peer arrive in order. They wait until there is a link, which either end may open.
  // Those that `may_wait` are gathered for a few milliseconds while they come thick and fast.
  void send(int peer, const Frame& frame, bool may_wait);
  void send_gathered();
  void link(int peer);
  bool is_linked(int peer) const { return peers_[peer].links > 0; }
  bool is_open(int peer) const { return peers_[peer].proven > 0; }
  bool has_unsent(int peer) const {
    return !peers_[peer].unsent.empty() || local_links_.has_unpassed(peer);
  }
  void dial_stream(int peer, std::uint64_t channel) {
    dials_.push_back({peer, channel}), owner_.on_chore();
  }
  // Drops what waits for a peer that is gone.
  void give_up(int peer) { peers_[peer].unsent.clear(), peers_[peer].sent = 0; }

  // For a byte stream to the peer that has broken, though the control link may be well.
  void report_trouble(int peer, std::string_view trouble, Ending ending = Ending::kUnreachable) {
    owner_.on_ending(peer, ending, std::string(trouble));
  }

  void on_ready(std::uint64_t tag);
  // Dials, retries and drops strangers. Returns when it wants to be called again.
  Nanos tend(Nanos now);

  std::optional<StatusServer> status_server;

 private:
  static constexpr std::uint64_t kControl = ~std::uint64_t{0};
  static constexpr std::uint64_t kDeviceTag = ~std::uint64_t{0};

  // A dialer's identity in the handshake.
  struct Purpose {
    std::uint64_t from, to, channel;
  };
  struct Dial {
    int peer;
    std::uint64_t channel;
    int attempts = 0;
    Nanos not_before = 0;
  };
  struct Connection {
    os::Fd socket;
    std::unique_ptr<tls::Session> session;  // until the handshake's end, if it goes on in the clear
    std::optional<Dial> dial;               // if this end dialed
    Nanos accepted = 0;
    int peer = -1;                 // once it is proven
    std::optional<Answer> answer;  // to an inquirer, who stays a stranger
    std::string input;
    std::uint64_t channel = kControl;
    std::unique_ptr<verbs::Upgrade> upgrade;
  };
  // Two ranks that dial each other at once get two links. Each writes to the first that it had.
  struct Peer {
    os::Address address;
    int links = 0;  // being dialed, or proven
    int proven = 0;
    bool knows_of_link = false;  // A dialer's handshake ends before the other end's does.
    std::uint64_t writing = 0;   // the tag of the link that frames go to
    std::deque<Frame> unsent;
    std::size_t sent = 0;  // of the first unsent frame
    // Of frames that may wait, each soon after the last.
    int burst = 0;
    Nanos burst_at = 0;
  };

  void accept(const os::Fd& listener);
  void start(Dial dial, Nanos now);
  void retry(Dial dial, int error, Nanos now);
  const tls::Key* key_for(std::string_view identity, bool is_unix) const;
  std::string name_of_link(int peer) const;
  void shake_hands(std::uint64_t tag, Connection& connection);
  void upgrade(std::uint64_t tag, Connection& connection);
  void hand_over(std::uint64_t tag, Connection& connection);
  bool read_frames(std::uint64_t tag, Connection& connection);
  os::Transfer write(int peer, os::Bytes bytes);
  void flush(int peer);
  void drop(std::uint64_t tag);
  std::uint64_t add(Connection connection);
  void listen(bool listening);

  Owner& owner_;
  os::Poller& poller_;
  SpareDescriptors& spares_;
  LocalLinks& local_links_;
  const int rank_;
  const tls::Key key_;
  const verbs::Fabric fabric_;
  std::vector<Peer> peers_;
  std::vector<os::Fd> listeners_;
  std::map<std::uint64_t, Connection> connections_;
  std::uint64_t next_tag_;
  std::deque<std::uint64_t> strangers_;  // accepted and not yet proven, oldest first
  std::vector<Dial> dials_;
  std::set<std::uint64_t> probing_;  // upgrades that wait for their device
  bool congested_ = false;           // some peer has frames that its socket didn't take
  Nanos gathers_until_ = 0;          // frames that may wait
  Nanos deaf_until_ = 0;
};

}  // namespace coterie
