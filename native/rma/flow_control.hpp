// The rules for posting one window's requests to one target, whatever carries them.
//
// Batches go in the order of their submission. Each is cut at the queue's largest message, without
// its empty descriptors. A request is signalled only if something waits for it: the end of a batch,
// a fence, or half a queue of slots. No more is posted than the queue has slots and completions
// for. A fence waits until all before it is done, which alone orders a write after a read on every
// transport. So does a change of queue, and thus a notification after direct requests.
#pragma once

#include <deque>

#include "rma/batch.hpp"

namespace coterie::rma {

// Settings and counts, shared by a window's routes.
struct Policy {
  std::size_t depth;
  // For tests: smaller pieces, and a way to break the rules. It signals every request, ignores the
  // credits, and polls only when it has no more to post.
  std::size_t largest = std::numeric_limits<std::uint32_t>::max();
  bool reckless = false;

  std::uint64_t posted = 0, signalled = 0, peak_outstanding = 0;
};

class FlowControl {
 public:
  // `served` carries everything, in order. `direct` may be null.
  FlowControl(Policy& policy, const Memory& memory, std::unique_ptr<Queue> served,
              std::unique_ptr<Queue> direct);

  void submit(std::shared_ptr<Transfer> transfer);
  // Does a request at once, if nothing is queued and the queue can. See Queue::apply.
  bool apply(const Request& request);
  // Does a bounded amount of work, and returns whether there was any. Throws what a queue throws.
  bool advance();
  // The oldest transfer if it is done, or null. It is then the caller's to finish.
  std::shared_ptr<Transfer> take_done();
  // Ends the queues, and returns the transfers that are left.
  std::deque<std::shared_ptr<Transfer>> shut();

  const std::deque<std::shared_ptr<Transfer>>& transfers() const { return transfers_; }
  Queue& served() { return *served_.queue; }
  void arm(std::uint32_t bell) { current_->queue->arm(bell); }
  bool is_direct() const { return current_ == &direct_; }
  // Whether it must try again with no ring to say when.
  bool must_poll() const { return current_ == &direct_ && !chain_.empty(); }

 private:
  struct Path {
    std::unique_ptr<Queue> queue;
    Queue::Limits limits{};
    std::uint64_t made = 0, done = 0;  // requests
  };

  Path& path_of(const Descriptor& descriptor);
  bool ends_run(const Batch& batch, const Path& path);
  void cut();
  bool cut_piece(Transfer& transfer, const Descriptor& descriptor);
  bool post();
  bool poll();

  Policy& policy_;
  const std::size_t item_;
  const Type type_;
  Path served_, direct_;
  Path* current_ = &served_;  // the only one with requests outstanding

  std::deque<std::shared_ptr<Transfer>> transfers_;
  // Where cutting goes on: at which transfer, descriptor and byte.
  std::size_t cutting_ = 0, descriptor_ = 0, byte_ = 0;
  bool fenced_ = false;
  std::vector<Request> chain_;  // cut, but not yet posted
  std::size_t chain_bytes_ = 0;
  std::deque<std::uint64_t> signals_;  // that are outstanding
  std::size_t unsignalled_ = 0;
};

}  // namespace coterie::rma
