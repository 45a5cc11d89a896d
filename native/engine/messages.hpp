// Point-to-point messages, for all groups of a world, on one channel between each pair of ranks.
//
// A small message travels at once (eagerly), while the sender has credit, and waits at the receiver
// if it must. For any other only an envelope travels, and the data follows when a receive has
// matched it (a rendezvous), or for a small one when credit has come back. So a channel can always
// be drained, at bounded cost, and no message holds up another.
//
// On a host, the receiver of a large one may pull the data from the sender's memory before it
// accepts. The sender still has the last word, an empty chunk. Without that the receive doesn't
// end, so nothing counts that was read after the send had been withdrawn.
//
// The channels also carry the collectives of groups that have none of their own: see
// multiplexed_channel.hpp.
#pragma once

#include <deque>
#include <mutex>

#include "engine/copy_costs.hpp"
#include "engine/message.hpp"
#include "engine/pair_channel.hpp"

namespace coterie {

class Messages final : public Engine {
 public:
  static constexpr std::size_t kLongestDescriptor = 32 << 10;
  static constexpr std::size_t kLargestEager = 64 << 10;

  explicit Messages(ControlPlane& control);
  ~Messages() { shut(); }

  // Does as much of a send, receive or probe as it can at once.
  void submit(Message& message);
  // Ends a receive or probe that has matched nothing. Returns whether it did.
  bool cancel(Message& message);
  // Starts a message's clock anew.
  void limit(Message& message, Nanos timeout);
  // Ends any message. It is done when this returns.
  void abandon(Message& message, const std::string& why);
  // Lets a send that awaits it take its last step. If there is no room, it will ask again.
  void commit(Message& send);
  // Undoes a receive that is done: the next one gets its message, which is at `data`, or its news
  // of a death.
  void put_back(const Message& receive, const std::byte* data);

  // The sender and tag of up to `most` messages that wait in a group, oldest first, and each once.
  std::vector<std::pair<int, std::int64_t>> waiting(const Membership& group, std::size_t most);
  // The ranks whose hosts lack some of what was sent to them: those that are slow to take it, which
  // are asked to, and those that can't be reached.
  std::vector<Blame> undelivered(Nanos now);
  // Fails a closed group's calls and drops its messages.
  void forget(const Membership& group);
  // For a group that makes no more collectives here.
  void forget_collectives(const Membership& group);
  void shut();

  Progress advance() override;
  void arm() override;
  Nanos supervise(Nanos now) override;
  bool is_idle() const override { return idle_.load(std::memory_order_acquire); }

 private:
  friend class MultiplexedChannel;

  static constexpr std::size_t kDepth = PairChannel::kMostSlots;

  // What a message on a channel is. That is its header's `flags`, and these are its other fields:
  enum Packet : std::uint32_t {
    // `signature` is the group, `total` the tag, and `call` the length of the descriptor, which
    // begins the payload.
    kWhole,     // The data follows.
    kEnvelope,  // A Transfer follows.
    kStreamed,  // The same, and the data comes unasked.
    // `signature` is the transfer's number, and `total` credit: what is given back, or in the last
    // chunk or a retraction what the data has cost.
    kAccept,  // Here `total` is how much has been pulled.
    kData,
    kRetract,
    kCredit,
    // `signature` is the group.
    kCollective,  // The payload is a collective's header and payload.
    kConsumed,    // `total` of those have been read, in the group's `call`th round.
  };
  // Its number has 64 bits, since a send may wait while any number of others pass it.
  struct Transfer {
    std::uint64_t number, size;
    std::uint64_t address = 0;  // of the data. It travels only if that may be pulled.

    std::size_t length() const { return address ? sizeof *this : offsetof(Transfer, address); }
  };
  // A matched transfer that has yet to be accepted.
  struct Pull {
    std::uint64_t transfer, address;
    std::size_t moved = 0;
  };

  // A message that has come, or been announced.
  struct Envelope : List<Envelope>::Link {
    static constexpr bool kIsMessage = true;

    Selector selector;
    std::uint64_t order;
    Descriptors descriptor;
    std::size_t size;
    std::uint64_t transfer = 0;  // unless it came whole
    bool is_accepted = false;    // its data comes without being asked for again
    os::Memory data;
    std::size_t moved = 0;
    bool filled = false;        // the last of a transfer's data has come
    std::size_t price = 0;      // the credit that it holds
    std::uint64_t address = 0;  // from which it may be pulled

    int from() const { return selector.source; }
    bool is_filling() const { return transfer && is_accepted && !filled; }
  };

  // Paces requests that a rank read its channel. They come ever more rarely, since those to a
  // frozen rank pile up.
  struct Reminder {
    Nanos due = 0, pause = kMillisecond;
  };

  // A collective's message that waits to be sent or to be read.
  struct Piece : List<Piece>::Link {
    struct Free {
      void operator()(Piece* piece) const { std::free(piece); }
    };
    using Owned = std::unique_ptr<Piece, Free>;

    static Owned make(std::uint64_t group, const Header& header, const std::byte* payload);
    const std::byte* payload() const { return reinterpret_cast<const std::byte*>(this + 1); }

    std::uint64_t group;
    alignas(16) Header header;
  };
  struct Pieces : List<Piece> {
    ~Pieces() { clear(); }
    void clear();
    Piece::Owned pop();
  };
  // What has come from one rank for one group's collectives.
  struct Inbound {
    Pieces pieces;
    std::uint32_t round = 0;
    std::uint64_t consumed = 0;  // of what this rank has sent it in that round
  };
  using GroupInbound = std::unordered_map<int, Inbound>;

  struct Peer {
    Peer(PairChannels& channels, int number) : rank(number), channel(channels, number) {}

    bool has_more() const {
      return !notes.empty() || !pieces.empty() || !unsent.empty() || !sending.empty();
    }

    const int rank;
    PairChannel channel;
    List<Message> unsent, unaccepted, sending, uncommitted, receiving;
    // By their transfers' numbers.
    std::unordered_map<std::uint64_t, Message*> sends, receives;
    std::unordered_map<std::uint64_t, Envelope*> envelopes;
    std::deque<Header> notes;
    std::vector<Pull> pulls;
    Pieces pieces;
    std::size_t spent = 0;  // credit in use at the peer
    std::size_t owed = 0;   // credit to give back to it
    std::uint64_t transfers = 0;
    std::size_t listeners = 0;   // unmatched receives that name it
    std::size_t filling = 0;     // envelopes whose data is on its way
    std::optional<int> process;  // to pull from, or 0, once that is known
    bool draining = false;
    bool may_have_sent = false;  // and a receive from anyone has yet to find its channel empty
    bool stuck = false;          // on a full channel
    bool nudged = false;
    bool starved = false;  // a small message waits for credit
    Reminder reminder;
    bool expects_delivery = false;  // something was sent to it, and it has not been given up on
    bool silent = false;            // it has ended, and all that it sent has been read
  };

  // What a message takes of its receiver's credit. A tiny one that waits takes five times as much
  // memory, but so would its envelope if it had to ask, and then each receive a round trip too.
  static std::size_t cost(std::size_t described, std::size_t size) { return 64 + described + size; }
  template <class T>
  static T* find(const std::unordered_map<std::uint64_t, T*>& all, std::uint64_t transfer) {
    const auto found = all.find(transfer);
    return found == all.end() ? nullptr : found->second;
  }

  // messages.cpp
  std::unique_lock<std::mutex> enter();
  SharedFailure obstacle(Message& message);
  // Whoever may give a peer work gets it from here, so that the others need no look.
  Peer& engage(int rank) { return active_.insert(rank), *peers_[rank]; }
  void find_work();
  bool exchange(Peer& peer);
  // The count of unmatched receives that name a rank, or for -1 anyone.
  std::size_t& listeners(int rank) { return rank < 0 ? listening_to_all_ : engage(rank).listeners; }
  bool listens_to(const Peer& peer) const;
  void listen(Message& receive);
  void unlink(Message& message);
  void move_to(List<Message>& list, Message& message) { unlink(message), list.push_back(message); }
  void finish(Message& message, SharedFailure failure = nullptr);
  void wake_waiters();
  void update_idle();
  void arm(Peer& peer, bool listens);

  // messages_sending.cpp
  void begin_send(Message& send);
  void send_to_self(Message& send, bool needs_commit);
  bool open(Peer& peer);
  bool send_some(Peer& peer);
  void post(Peer& peer, const Header& header, const std::byte* payload);
  bool send_next(Peer& peer);
  bool send_envelope(Peer& peer);
  bool send_data(Peer& peer);
  bool send_piece(Peer& peer, std::uint64_t group, const Header& header, const std::byte* payload);
  bool holds_back(Peer& peer, Message& send);
  void on_credit(Peer& peer, std::size_t credit);

  // messages_receiving.cpp
  bool receive_one(Peer& peer);
  bool receive_data(Peer& peer, const Header& header);
  bool pull_some(Peer& peer);
  bool begins_pull(Peer& peer, std::size_t size);
  void on_envelope(Peer& peer, const Header& header, const std::byte* payload);
  void on_retract(Peer& peer, std::uint64_t transfer);
  void on_collective(Peer& peer, const Header& header, const std::byte* payload);
  void arrive(Envelope& envelope, const std::byte* data);
  void search(Message& receive);
  bool match(Message& receive, Envelope& envelope, const std::byte* data);
  void discard(Envelope& envelope);
  void repay(int rank, std::size_t price);

  // messages_faults.cpp: ending those that can't finish.
  template <class Visit>
  void for_each_message(Visit visit);
  void drop(Message& message, SharedFailure failure);
  void salvage(Message& receive, SharedFailure failure);
  SharedFailure given_up(const Message& message, const std::string& why) const;
  void fail_all(const std::string& why);
  void remind(int rank, Nanos now);
  void collect_last_words(Nanos now);
  std::optional<Blame> silenced(const GroupHealth& health, int rank);
  SharedFailure verdict(const Message& message, Nanos now);
  SharedFailure lost(const Message& message, std::vector<Blame> blames);

  ControlPlane& control_;
  const std::size_t credit_;
  std::mutex mutex_;
  std::atomic<int> knocking_ = 0;
  PairChannels channels_;
  std::vector<std::unique_ptr<Peer>> peers_;
  CopyCosts costs_;
  RankSet active_;  // has all peers with something under way. Only `update_idle` takes any out.
  MatchQueue<Envelope> unexpected_;  // that nothing has matched. It owns them.
  MatchQueue<Message> posted_;       // receives and probes that have matched nothing
  std::unordered_map<std::uint64_t, GroupInbound> inbound_;
  std::uint64_t arrivals_ = 0, posts_ = 0;
  std::size_t listening_to_all_ = 0;
  std::size_t under_way_ = 0;
  std::atomic<bool> idle_ = true;
  Nanos next_look_ = kNever, rests_until_ = 0;
  Nanos asks_holders_at_ = 0;
  std::uint64_t news_ = 0;
  std::pair<std::uint64_t, std::uint64_t> open_group_;  // one that was, and the news at that time
};

}  // namespace coterie
