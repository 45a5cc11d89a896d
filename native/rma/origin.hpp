// The end that asks: it moves along this rank's transfers to windows, and its fetches.
#pragma once

#include <unordered_map>

#include "rma/target.hpp"

namespace coterie::rma {

struct Fetch : Call {
  using Call::Call;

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
  // The owners hear of its success only at `confirm`, and until then it can be taken back.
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

  void abandon(Call& call, const std::string& why) override;
  void take_back(Call& call) override;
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
  using Endpoint::enter;

  Progress advance() override;
  void arm() override;
  Nanos supervise(Nanos now) override;
  bool is_idle() const override { return idle_.load(std::memory_order_acquire); }

 private:
  // A link with transfers under way.
  struct Use {
    std::shared_ptr<Window> window;
    Window::Link* link;
  };
  struct Note {
    Header header;
    std::string name;
  };
  struct Peer {
    Peer(ControlPlane& control, int rank) : line(control, rank, true) {}
    bool is_busy() const {
      return !uses.empty() || !items.empty() || !notes.empty() || (!ended && line.is_stuck());
    }

    Line line;
    std::vector<Use> uses;
    std::unordered_map<std::uint32_t, std::pair<Fetch*, Fetch::Item*>> items;  // by ticket
    std::deque<Note> notes;
    bool ended = false;
  };

  // origin.cpp
  bool tend(int rank);
  bool receive(int rank);
  void drain(int rank);
  bool drive(int rank, const Use& use);
  void break_link(int rank, const Window& window, Window::Link& link, const SharedFailure& failure);
  void supervise_links(int rank, Nanos now);
  void update_idle();

  // origin_values.cpp
  void note(int rank, Header header, std::string name = "");
  bool send_notes(Peer& peer);
  bool receive_value(Peer& peer, const Header& header);
  bool collect_own();
  void answer(Fetch& fetch, bool received);
  void end(Fetch& fetch, SharedFailure failure);
  void supervise_fetch(Fetch& fetch, Nanos now);

  Target& target_;
  std::deque<Peer> peers_;
  std::map<Fetch*, std::shared_ptr<Fetch>> fetches_;
  std::uint32_t tickets_ = kFirstCount;
  std::atomic<bool> idle_ = true;
  Nanos next_look_ = kNever;
  std::uint64_t news_ = 0;
};

}  // namespace coterie::rma
