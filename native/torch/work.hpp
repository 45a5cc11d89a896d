// A call that is under way, as torch sees it.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "torch/sequencer.hpp"
#include "torch/transfer.hpp"
#include "torch/unfinished.hpp"

namespace coterie::backend {

class Work;

// What a backend shares with its calls, which may outlive it.
struct Shared {
  Shared(Object delegate, coterie_communicator* communicator, double seconds)
      : group(std::move(delegate), communicator), timeout(seconds) {}

  void sweep() { collectives.sweep(), messages.sweep(); }

  const Group group;
  std::atomic<double> timeout;
  const std::shared_ptr<Sequencer> sequencer = std::make_shared<Sequencer>(std::chrono::seconds(1));
  Unfinished<Work> collectives, messages;
  std::atomic<std::uint64_t> collectives_made = 0;
};

// A signal that comes during a call would raise just after it, and the program would take the call
// for not having happened. So after a wait of this length the backend looks for signals itself,
// while it can still see to that. Shorter ones are spared taking the GIL.
constexpr auto kLongWait = std::chrono::microseconds(250);

// How torch knows a call.
struct Label {
  const char* title;  // in the profiler
  c10d::OpType type;
  at::TensorList inputs;
};

class Work final : public c10d::Work {
 public:
  // Within `Unobserved`. A negative timeout is the group's.
  Work(std::shared_ptr<Shared> shared, const Label& label, Call call, double timeout);
  ~Work() override;

  // The backend calls one of these three, without the GIL.
  void run();
  void start();
  void start_in_turn();
  // Undoes a message's call whose Work the program won't get.
  void abandon();
  // Without the GIL. Finishes it if it is done, and returns whether it is.
  bool poll();

  bool wait(std::chrono::milliseconds patience = kNoTimeout) override;
  bool isCompleted() override;
  bool isSuccess() const override { return !is_finished_ || !error_; }
  std::exception_ptr exception() const override { return is_finished_ ? error_ : nullptr; }
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  c10::intrusive_ptr<Work> self() { return c10::intrusive_ptr<Work>::reclaim_copy(this); }
  const Group& group() const { return shared_->group; }
  double timeout() const { return timeout_ < 0 ? shared_->timeout.load() : timeout_; }
  Unfinished<Work>& peers() { return is_message_ ? shared_->messages : shared_->collectives; }

  bool await_turn(Clock::time_point deadline);
  bool drive(Clock::time_point deadline);
  void withdraw();
  void renew();
  void settle(std::exception_ptr error);
  void await_gpu() const;
  void resolve(bool is_awaited);
  void raise_if_failed();

  const std::shared_ptr<Shared> shared_;
  Call call_;
  const std::unique_ptr<Transfer> transfer_;
  const double timeout_;
  const bool is_message_;
  // A message's number among those of the thread that made it, and the count of those.
  std::uint64_t number_ = 0;
  std::shared_ptr<const std::atomic<std::uint64_t>> messages_made_;
  std::optional<c10::Stream> stream_;  // of the GPU, when the call was made

  // A message's future has a sequencer to itself, as it may stay open for long.
  std::shared_ptr<Sequencer> sequencer_;
  std::atomic<Sequencer::Ticket> ticket_ = 0;  // of its last task there

  std::recursive_mutex lock_;  // A signal's handler may come back to it.
  Unfinished<Work>::Key key_ = 0;
  int waiters_ = 0;
  bool is_started_ = false, is_withdrawn_ = false, is_settling_ = false, is_hurried_ = false;
  c10::intrusive_ptr<c10::ivalue::Future> future_;

  // The outcome, published by `is_finished_`.
  std::atomic<bool> is_finished_ = false, is_reported_ = false;
  std::exception_ptr error_;
  int source_ = -1;
};

}  // namespace coterie::backend
