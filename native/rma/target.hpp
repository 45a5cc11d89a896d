// The end that answers: it serves this rank's windows and published values to the other ranks.
// With nothing to do it is idle and armed, so the service thread sleeps until a request comes.
#pragma once

#include <list>

#include "rma/rma_channel.hpp"
#include "rma/window.hpp"

namespace coterie::rma {

// A value is a list of byte strings, whose meaning is Python's business.
struct Bytes {
  os::Memory data;
  std::size_t size;
};

struct Publication {
  enum class State { kLive, kDelivered, kWithdrawn };

  std::shared_ptr<Membership> membership;
  std::string name;
  std::vector<std::span<const std::byte>> parts;
  std::vector<os::Memory> snapshot;
  bool for_anyone;
  std::set<int> missing;  // readers that have sent no receipt,
  std::set<int> served;   // and those of them that have a fetch of it under way
  std::atomic<State> state = State::kLive;
};

// A wait for a notification, or for a publication's receipts.
struct TargetWait : Operation {
  using Operation::Operation;

  std::shared_ptr<Window> window;
  int rank = -1;
  std::shared_ptr<Publication> publication;
};

class Target final : public Endpoint {
 public:
  explicit Target(ControlPlane& control);

  void submit(std::shared_ptr<TargetWait> wait);
  void abandon(Operation& call, const std::string& why) override;
  void undo(Operation& call) override;
  void forget(const Membership& membership, const SharedFailure& ending);
  bool delivered();
  void shut();

  void open(std::shared_ptr<Window> window);
  void close(Window& window, const SharedFailure& ending);
  // What a rank has said, if that was that it has closed the window.
  std::optional<Blame> closing_of(const Window& window, int rank);
  // Whether any other rank may still send requests to it.
  bool has_users(const Window& window);
  std::vector<std::shared_ptr<Window>> windows_of(const Membership& membership);
  // This rank's requests to itself.
  void perform(Window& window, std::span<const Request> chain);

  // Returns false if the name is live.
  bool publish(std::shared_ptr<Publication> publication);
  void withdraw(Publication& publication);
  // This rank's fetches from itself: a kFetch, kReceipt or kCancel, and the value once it is there.
  void handle_own(const Header& header, std::string_view name);
  bool copy_own(std::uint32_t ticket, std::vector<Bytes>& parts);

  // Serves what has come, within bounds, on a thread that has other things to do.
  void catch_up();
  // Whether the service thread must be woken for a target that is not idle. If nothing is under way
  // it may nap on, since a local origin wakes it when needed. An origin on another host can't.
  bool is_urgent() const { return busy_ || has_remote_peer_; }

  Progress advance() override;
  void arm() override;
  Nanos supervise(Nanos now) override;
  bool is_idle() const override { return !busy_ && control_.doorbell().wakes_service(bell); }

 private:
  using Name = std::pair<std::uint64_t, std::string>;  // with its group
  using Waits = std::list<std::shared_ptr<TargetWait>>;

  struct FetchRequest {
    Name name;
    std::shared_ptr<Publication> value;  // null while it waits for one
    std::size_t part = 0, moved = 0;     // how far it has been sent
  };
  struct Peer {
    Peer(PairChannels& channels, int rank) : channel(channels, rank) {}

    RmaChannel channel;
    std::map<std::uint32_t, FetchRequest> fetches;  // by ticket
    std::deque<std::uint32_t> sending, retracting;
    bool blocked = false;        // the next request has no room for its reply
    bool may_have_sent = false;  // its channel has yet to be found empty
    bool ended = false;
  };

  // target.cpp
  void take_news();
  void find_work();
  bool serve(int rank);
  bool receive(int rank);
  void drain(int rank);
  bool try_finish(TargetWait& wait);
  void finish_waits();
  std::vector<int> awaited(const TargetWait& wait) const;

  // target_windows.cpp
  bool receive_requests(int rank, const Header& header);
  bool store(int rank, const Header& header, Window& window);
  bool run_chain(int rank, const Header& header, Window& window);
  bool refuse(int rank, const Header& header, std::string_view why);
  bool refuse_range(int rank, const Header& header, Window& window);

  // target_values.cpp
  void handle_fetch_message(int rank, const Header& header, std::string_view name);
  void end_fetch(int rank, std::uint32_t ticket, bool received);
  void grant(const Name& name);
  void retire(Publication& publication, Publication::State state);
  bool send_value(Peer& peer);

  PairChannels channels_;
  std::deque<Peer> peers_;
  RankSet active_;  // has all peers with something under way
  std::size_t ends_seen_ = 0;
  std::map<std::uint64_t, std::shared_ptr<Window>> windows_;
  std::map<Name, std::shared_ptr<Publication>> publications_;
  std::multimap<Name, std::pair<int, std::uint32_t>> waiting_;  // ranks and tickets, oldest first
  Waits waits_;
  bool waits_changed_ = false;  // some wait may be over
  std::uint64_t news_ = 0;
  std::atomic<bool> busy_ = false;
  bool has_remote_peer_ = false;
};

}  // namespace coterie::rma
