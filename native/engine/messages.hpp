// Point-to-point messages, for all groups of a world.
//
// A small message travels at once, while the sender has credit, and waits at the receiver if it
// must. For any other only an envelope travels, and the data follows when a receive has matched it,
// or for a small one when credit has come back.
// So a channel can always be drained, at bounded cost, and no message holds up another.
#pragma once

#include <deque>
#include <list>
#include <mutex>

#include "engine/membership.hpp"
#include "engine/task.hpp"

namespace coterie {

class Messages final : public Engine {
 public:
  static constexpr std::size_t kLongestForm = 32 << 10;

  explicit Messages(ControlPlane& control);

  // Does as much of a send, receive or probe as it can at once.
  void submit(std::shared_ptr<Membership> membership, std::shared_ptr<Task> task);
  // Ends a receive or probe that has matched nothing. Returns whether it did.
  bool cancel(Task& task);
  // Ends any task. It is done when this returns.
  void abandon(Task& task, const std::string& why);
  // Lets a send that awaits it take its last step. If there is no room, it will ask again.
  void commit(const Membership& membership, Task& task);
  // Undoes a receive that is done: the next one gets its message, which is at `data`, or its news
  // of a death.
  void put_back(Membership& membership, const Task& task, const std::byte* data);

  // The sender and tag of up to `most` messages that wait in a group, oldest first, and each once.
  std::vector<std::pair<int, std::int64_t>> waiting(const Membership& membership, std::size_t most);
  bool is_sending(const Membership& membership);
  // The ranks whose hosts lack some of what was sent to them: those that are slow to take it, which
  // are asked to, and those that can't be reached.
  std::vector<Blame> undelivered(Nanos now);
  // Fails a closed group's tasks and drops its messages.
  void forget(const Membership& membership);
  void shut();

  Progress advance() override;
  void arm() override;
  Nanos supervise(Nanos now) override;
  bool is_idle() const override { return idle_.load(std::memory_order_acquire); }

 private:
  static constexpr std::size_t kDepth = 256;
  static constexpr std::size_t kLargestWhole = 64 << 10;

  // Header::form says which of these a message is. `signature` is the group in the first two, and
  // else the transfer's number. `total` is the length of the data in the first two, and else
  // credit: what is given back, or what data that was sent unasked has cost.
  enum Kind : std::uint32_t { kWhole, kEnvelope, kAccept, kData, kRetract, kCredit };
  // The payload of a whole message or an envelope: this, the form, and then the data or the
  // transfer's number. That has 64 bits, since a send may wait while any number of others pass it.
  struct Label {
    std::int64_t tag;
    std::uint64_t form_size;
  };

  struct Envelope {
    std::uint64_t group;
    int from;
    std::int64_t tag;
    std::string form;
    std::size_t size;
    std::uint64_t arrival;
    std::optional<std::uint64_t> transfer;  // if it came as an envelope
    // An envelope has data if that came unasked, or if a receive matched it and then gave up.
    os::Memory data;
    std::size_t moved = 0;
    bool filled = false;    // the last of an envelope's data has come
    std::size_t price = 0;  // the credit that it holds

    bool is_filling() const { return transfer && data && !filled; }
  };
  struct Entry {
    std::shared_ptr<Membership> membership;
    std::shared_ptr<Task> task;
    int peer;  // -1 for anyone
    Nanos since;
    std::uint64_t transfer = 0;
    std::size_t moved = 0;
    std::size_t price = 0;   // the credit spent on sending its data unasked
    bool announced = false;  // its envelope has left
  };
  // An entry is in one list at a time, and is spliced from one to the next.
  using Entries = std::list<Entry>;

  // Paces requests that a rank read its channel. They come ever more rarely, since those to a
  // frozen rank pile up.
  struct Reminder {
    Nanos due = 0, pause = kMillisecond;
  };

  struct Peer {
    Peer(ControlPlane& control, std::shared_ptr<GroupHealth> health, int rank,
         Channel::Capacity capacity)
        : channel(control, std::move(health), {rank}, capacity, &traffic) {}

    PeerTraffic traffic;
    Channel channel;
    Entries unsent, unaccepted, sending, uncommitted, receiving;
    std::deque<Header> notes;
    std::size_t spent = 0;  // credit in use at the peer
    std::size_t owed = 0;   // credit to give back to it
    std::uint64_t transfers = 0;
    std::size_t listeners = 0;  // unmatched receives that name it
    bool draining = false;
    bool filling = false;  // some envelope from it may be
    bool stuck = false;    // on a full channel
    bool nudged = false;
    bool starved = false;  // a small message waits for credit
    Reminder reminder;
    bool expects_delivery = false;  // something was sent to it, and it has not been given up on
    bool silent = false;            // it has ended, and all that it sent has been read
  };

  // message engine.cpp: moving messages.
  std::unique_lock<std::mutex> enter();
  Progress advance_locked();
  // The count of unmatched receives that name a rank, or for -1 anyone.
  std::size_t& listeners(int rank) { return rank < 0 ? listening_to_all_ : peers_[rank].listeners; }
  bool listens_to(const Peer& peer) const;
  bool send_some(int rank);
  bool send_next(Peer& peer);
  bool send_label(Peer& peer);
  void send_to_self(Entries& fresh, bool needs_commit);
  bool holds_back(Peer& peer, Entries& list);
  void on_credit(Peer& peer, std::size_t credit);
  Envelope* find_envelope(int rank, std::uint64_t transfer);
  bool receive_one(int rank);
  void read_label(int rank, const Header& header, const std::byte* payload);
  void on_retract(int rank, std::uint64_t transfer);
  void arrive(Envelope envelope, const std::byte* data);
  void search(Entries::iterator entry);
  static bool wants(const Entry& entry, const Envelope& envelope);
  bool match(Entries::iterator entry, Envelope& envelope, const std::byte* data);
  void repay(int rank, std::size_t price);
  void finish(Entries& list, Entries::iterator entry, SharedFailure failure = nullptr);
  void update_idle();

  // message engine_faults.cpp: ending those that can't finish.
  template <class Visit>
  void for_each_entry(Visit visit);
  void drop(Entries& list, Entries::iterator entry, SharedFailure failure);
  void salvage(Entries::iterator entry, SharedFailure failure);
  void fail_all(const std::string& why);
  void remind(int rank, Nanos now);
  void collect_last_words(Nanos now);
  std::optional<Blame> silenced(const GroupHealth& health, int rank);
  SharedFailure verdict(const Entry& entry, Nanos now);
  SharedFailure lost(const Entry& entry, std::vector<Blame> blames);

  ControlPlane& control_;
  std::size_t chunk_, credit_;
  std::mutex mutex_;
  std::atomic<int> knocking_ = 0;
  std::deque<Peer> peers_;
  std::list<Envelope> envelopes_;  // that nothing has matched, oldest first
  Entries listening_;              // receives and probes that have matched nothing, oldest first
  std::uint64_t arrivals_ = 0;
  std::size_t listening_to_all_ = 0;
  std::size_t entries_ = 0;
  std::atomic<bool> idle_ = true;
  Nanos next_look_ = kNever;
  std::uint64_t news_ = 0;
};

}  // namespace coterie
