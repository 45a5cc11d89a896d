// The end that asks: it moves along this rank's transfers to windows, and its fetches.
#pragma once

#include <unordered_map>

#include "rma/target.hpp"

namespace coterie::rma {

struct Fetch : Operation {
  using Operation::Operation;

  struct Item {
    int rank;
    std::string name, words;
    std::uint32_t ticket = 0;
    std::vector<Bytes> parts;
    std::size_t left = 0;  // of the last part
    bool whole = false;
  };

  std::vector<Item> items;
  std::size_t missing = 0;
  // The owners hear of its success only at `confirm`, and until then it can be undone.
  bool awaits_confirmation = false;
};

class Origin final : public Endpoint {
 public:
  Origin(ControlPlane& control, Target& target);

  // Each does as much as it can at once.
  void submit(const std::shared_ptr<Window>& window, int member,
              std::shared_ptr<Transfer> transfer);
  void submit(std::shared_ptr<Fetch> fetch);
  // Does a request with no transfer. Returns false if it must be submitted instead, which is also
  // how any failure is found.
  bool apply(Window& window, int member, const Request& request);

  void abandon(Operation& call, const std::string& why) override;
  void undo(Operation& call) override;
  void confirm(Fetch& fetch);
  // Fails this rank's pending and later transfers to a member, as if `text` had been abandoned.
  void give_up(Window& window, int member, const std::string& text, const std::string& why);
  // Tells the other ranks that this one makes no more calls on a window.
  void drop(const Window& window);
  void close(Window& window, const SharedFailure& ending);
  void forget(const Membership& membership, const SharedFailure& ending);
  bool is_transferring(const Membership& membership, const Window* window = nullptr);
  bool delivered();
  void shut();
  // For reading or changing the origin's part of a window.
  using Endpoint::acquire;

  Progress advance() override;
  void arm() override;
  Nanos supervise(Nanos now) override;
  bool is_idle() const override { return idle_.load(std::memory_order_acquire); }

 private:
  // A route with transfers under way.
  struct ActiveRoute {
    std::shared_ptr<Window> window;
    Window::Route* route;
  };
  // A fetch request, receipt or cancellation that waits for room in the channel.
  struct Outgoing {
    Header header;
    std::string name;
  };
  struct Peer {
    Peer(PairChannels& channels, int rank) : channel(channels, rank) {}
    bool is_busy() const {
      return !active.empty() || !items.empty() || !outgoing.empty() ||
             (!ended && channel.is_stuck());
    }

    RmaChannel channel;
    std::vector<ActiveRoute> active;
    std::unordered_map<std::uint32_t, std::pair<Fetch*, Fetch::Item*>> items;  // by ticket
    std::deque<Outgoing> outgoing;
    bool ended = false;
  };

  // origin.cpp
  bool advance_peer(int rank);
  bool receive(int rank);
  void drain(int rank);
  bool advance_route(int rank, const ActiveRoute& busy);
  void fail_route(int rank, const Window& window, Window::Route& route,
                  const SharedFailure& failure);
  void supervise_routes(int rank, Nanos now);
  void update_idle();

  // origin_values.cpp
  void enqueue(int rank, Header header, std::string name = "");
  bool send_queued(Peer& peer);
  bool receive_value(Peer& peer, const Header& header);
  bool collect_own();
  void send_receipts(Fetch& fetch, bool received);
  void end(Fetch& fetch, SharedFailure failure);
  void supervise_fetch(Fetch& fetch, Nanos now);

  Target& target_;
  PairChannels channels_;
  std::deque<Peer> peers_;
  RankSet busy_;  // has all peers that are. Only `update_idle` takes any out.
  std::map<Fetch*, std::shared_ptr<Fetch>> fetches_;
  std::uint32_t tickets_ = kFirstCount;
  std::atomic<bool> idle_ = true;
  Nanos next_look_ = kNever;
  std::uint64_t news_ = 0;
};

}  // namespace coterie::rma
