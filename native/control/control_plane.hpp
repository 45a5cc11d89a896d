// This process's place in one world: what it knows of the other ranks, and how it tells them
// things.
#pragma once

#include <mutex>
#include <optional>
#include <unordered_set>

#include "control/connections.hpp"
#include "control/health.hpp"
#include "transport/arena.hpp"

namespace coterie {

// The channel of point-to-point messages, which all groups of a world share. Each group's
// collectives have a channel with the group's id.
constexpr std::uint64_t kMessageChannel = 0;
// The channels of one-sided calls: those that the lower rank of a pair makes, and the higher.
constexpr std::uint64_t kUpwardChannel = -2, kDownwardChannel = -3;

class ControlPlane : Connections::Owner {
 public:
  // Poller tags below the connection manager's. A stream's is the doorbell bit of its channel.
  static constexpr std::uint64_t kEventTag = 0;
  static std::uint64_t stream_tag(std::uint32_t bell) { return bell; }

  struct Peer {
    bool local = false;  // reached through shared memory
    int node = -1;       // as in its address
    std::optional<Blame> end;
    Nanos ended_at = 0;
    bool was_altered = false;  // its data was, which counts for more than any leaving of its own
    std::optional<std::string> goodbye;
    std::uint64_t shortages = 0;       // how often it has run out of descriptors or recovered
    std::unique_ptr<ArenaView> arena;  // for a local peer, set once by its hello
    std::atomic<std::uint64_t> messages_sent = 0;
  };

  // A rank has stopped using a window of this one.
  struct Quit {
    std::uint64_t window;
    Blame why;
  };

  // A peer with a Unix address is local.
  ControlPlane(int rank, const tls::Key& key, std::vector<os::Address> addresses,
               std::vector<os::Fd> listeners, verbs::Fabric fabric);
  virtual ~ControlPlane() = default;

  int rank() const { return rank_; }
  int size() const { return peers_.size(); }
  const Doorbell& doorbell() const { return local_links_.own().doorbell(); }
  LocalLinks& local_links() { return local_links_; }
  os::Poller& poller() { return poller_; }
  // Changes whenever something arrives that a channel or a stuck call should look at.
  std::uint64_t news() const { return news_.load(std::memory_order_acquire); }
  void wake_service() const { os::raise_event(local_links_.event()); }
  // Whether one has come since the last call, and whether `take_drain_requests` has any.
  bool has_new_drain_request() { return has_new_drain_request_.exchange(false); }
  bool has_drain_requests() const { return has_drain_requests_.load(std::memory_order_relaxed); }
  // Only `local`, `node` and the atomics may be used without the lock.
  Peer& peer(int rank) { return peers_[rank]; }

  // Everything below needs this lock. It is taken last, and never held across a wait.
  std::mutex mutex;

  Connections& connections() { return *connections_; }
  SpareDescriptors& spare_descriptors() { return *spares_; }
  // Taken before `mutex`, from making a segment until it is shared. The spares suffice for one.
  std::mutex sharing;
  // Reads what has come, and returns when to tend it again. `tags` are the poller's.
  Nanos serve(std::span<const std::uint64_t> tags);
  std::shared_ptr<GroupHealth> health(std::uint64_t group);
  bool has_closed(std::uint64_t group) const;
  bool has_any_ended() const { return !ended_.empty(); }
  // The ranks that have ended, in the order in which this one heard of it.
  const std::vector<int>& ended() const { return ended_; }
  // For a group that this rank has just made.
  void set_members(GroupHealth& health, std::vector<int> members);

  void tell(int peer, const Frame& frame, bool dial, bool may_wait = false);
  void share_outbox(std::uint64_t channel, int peer, std::size_t reader, os::SharedFd segment);
  void request_stream(GroupHealth& channel, int peer);
  void request_drain(int peer);
  std::vector<int> take_drain_requests();
  void quit(int peer, std::uint64_t window, Cause cause, const std::string& why, bool dial);
  std::vector<Quit> take_quits() { return std::exchange(quits_, {}); }
  // Tells a member where this rank stands, and asks the same, unless a question is still open.
  void ask(GroupHealth& health, int member, Nanos now);
  void refuse(GroupHealth& health, std::uint64_t call, const std::string& text);
  // The members that this rank links to, so that news reaches all, even past frozen ones.
  std::vector<int> fingers(const GroupHealth& health, bool first_hand) const;
  // Tells those, and the members that it reaches anyway. Each that takes it for news does the same.
  void spread(const GroupHealth& health, const Frame& frame, bool first_hand);
  // Records a failure that this rank found, and spreads it.
  void fail(GroupHealth& health, Failure failure) { adopt(health, std::move(failure), true); }
  // `for_good` if it is this rank's last group, and so a goodbye follows.
  void leave(GroupHealth& health, const std::string& error, bool for_good);

  bool is_out_of_descriptors(int rank) const { return peers_[rank].shortages % 2; }
  // Corrects the blames of a call that has timed out. A rank that is out of descriptors seems slow
  // or frozen to others, and they do to it.
  std::vector<Blame> blame_shortages(std::vector<Blame> blames) const;

  void say_goodbye(const std::string& error);
  bool has_unsent() const;
  void hang_up();

 private:
  void on_frame(int peer, Fields fields, std::deque<os::Fd>& passed) override;
  void on_stream(int peer, std::uint64_t channel, std::unique_ptr<ByteStream> byte_stream) override;
  void on_accepted(int peer) override {
    tell(peer, goodbye_.value_or(Frame(Topic::kWelcome)), false);
  }
  void on_ending(int peer, Ending ending, const std::string& detail) override;
  void on_local_end(int peer, const std::string& trouble) override;
  void on_chore() override { wake_service(); }
  void on_report(int peer, GroupHealth& health, Fields& fields);
  void on_departure(int peer, GroupHealth& health, Fields& fields);

  // For what arrives. Each gives null otherwise.
  std::shared_ptr<GroupHealth> health_unless_forgotten(std::uint64_t group);
  std::shared_ptr<GroupHealth> health_unless_closed(std::uint64_t group);

  void tell_members(const GroupHealth& health, const Frame& frame);
  void tell_departure(const GroupHealth& health, int peer, bool dial, bool may_wait);
  Frame report(const GroupHealth& health, const CurrentCall& current, Nanos asking,
               Nanos answering) const;
  void adopt(GroupHealth& health, Failure failure, bool first_hand);
  void record_end(int peer, Ending ending, const std::string& detail);
  void record_end(Blame end);
  void record_shortages(int rank, std::uint64_t count);
  void link_to_next();
  void watch_next_local();
  void forget_if_over(const GroupHealth& health);
  void announce();

  const int rank_;
  std::vector<Peer> peers_;
  bool spans_hosts_ = false;
  std::optional<Frame> goodbye_;  // once it has been said
  std::vector<int> ended_;
  int next_ = -1;  // the living rank that this one passes news of deaths to
  os::Poller poller_;
  std::optional<SpareDescriptors> spares_;
  LocalLinks local_links_;
  std::optional<Connections> connections_;
  std::map<std::uint64_t, std::shared_ptr<GroupHealth>> groups_;
  // The latest groups whose health records have ended. Their frames, messages and streams may yet
  // come.
  std::deque<std::uint64_t> forgotten_;
  std::unordered_set<std::uint64_t> is_forgotten_;
  std::vector<Quit> quits_;
  std::atomic<std::uint64_t> news_ = 1;
  std::vector<int> drain_requests_;
  std::atomic<bool> has_drain_requests_ = false, has_new_drain_request_ = false;
};

}  // namespace coterie
