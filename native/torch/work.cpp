#include "torch/work.hpp"

#include <ATen/record_function.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

namespace coterie::backend {
namespace {

using Seconds = std::chrono::duration<double>;

bool needs_python(const Call& call) {
  const auto is_unusual = [](const at::Tensor& tensor) {
    return tensor.defined() && (!tensor.is_cpu() || tensor.is_sparse());
  };
  return std::any_of(call.steps.begin(), call.steps.end(), [&](const Step& step) {
    return is_unusual(step.in) || is_unusual(step.out) ||
           std::ranges::any_of(step.ins, is_unusual) || std::ranges::any_of(step.outs, is_unusual);
  });
}

std::optional<Tensors> profiled_inputs(const Label& label) {
  return at::hasCallbacks() ? std::optional(label.inputs.vec()) : std::nullopt;
}

}  // namespace

Work::Work(std::shared_ptr<Shared> shared, const Label& label, Call call, double timeout)
    : c10d::Work(shared->group.rank, label.type, at::hasCallbacks() ? label.title : nullptr,
                 profiled_inputs(label)),
      shared_(std::move(shared)),
      call_(std::move(call)),
      transfer_(needs_python(call_) ? transfer_in_python(call_) : transfer_in_core(call_)),
      timeout_(timeout),
      is_message_(c10d::isP2POp(label.type)) {
  call_.steps.clear();
  if (call_.gpu) stream_ = c10::impl::VirtualGuardImpl(call_.gpu->type()).getStream(*call_.gpu);
  if (is_message_) {
    thread_local const auto made = std::make_shared<std::atomic<std::uint64_t>>(0);
    number_ = ++*made, messages_made_ = made;
  } else {
    ++shared_->collectives_made, sequencer_ = shared_->sequencer;
  }
}

Work::~Work() {
  if (!error_) return;
  if (!Py_IsInitialized()) {
    new std::exception_ptr(std::move(error_));  // Freeing it would need the interpreter.
  } else if (!is_reported_ && !group().is_inherited()) {
    group().log(error_, false);
  }
}

void Work::run() {
  const Clock::time_point began = Clock::now();
  is_started_ = true;
  transfer_->start(timeout(), true);
  try {
    settle(nullptr);
    shared_->sweep();
    if (Clock::now() - began > kLongWait) group().heed_signals();
  } catch (const python_error&) {
    is_reported_ = true;
    transfer_->withdraw();
    throw;
  }
  raise_if_failed();
}

// A message's clock starts when it is waited for.
void Work::start() {
  const std::lock_guard lock(lock_);
  const c10::OptionalStreamGuard on_stream(stream_);
  transfer_->start(is_message_ ? HUGE_VAL : timeout(), false);
  is_started_ = true;
  key_ = peers().add(self());
}

void Work::start_in_turn() {
  ticket_ = sequencer_->add([work = self()] {
    try {
      work->start();
    } catch (const std::exception&) {
      const std::lock_guard lock(work->lock_);
      work->settle(std::current_exception());
    }
  });
}

bool Work::poll() {
  if (is_finished_) return true;
  const std::lock_guard lock(lock_);
  if (!is_finished_ && is_started_ && !is_withdrawn_ && !is_settling_ && transfer_->is_done()) {
    settle(nullptr);
  }
  return is_finished_;
}

// Under the lock, unless no other thread knows of it. If a signal interrupts it, it is to be done
// again.
void Work::settle(std::exception_ptr error) {
  is_settling_ = true;
  try {
    if (error) std::rethrow_exception(error);
    const Unobserved unobserved;
    const c10::OptionalStreamGuard on_stream(stream_);
    source_ = transfer_->finish();
    call_.end();
    if (stream_) await_gpu();
  } catch (const std::exception&) {
    is_settling_ = false;
    if (!error && group().is_interruption(std::current_exception())) throw;
    is_settling_ = true, error_ = std::current_exception();
  }
  if (recordFunctionEndCallback_) std::exchange(recordFunctionEndCallback_, nullptr)();
  if (key_) peers().remove(key_);
  is_finished_ = true;
}

// The caller may go on in another stream.
void Work::await_gpu() const {
  c10::Event filled(stream_->device_type());
  filled.record(*stream_);
  for (const Clock::time_point began = Clock::now(); !filled.query();) {
    if (Seconds(Clock::now() - began).count() > timeout()) {
      group().throw_from("gpu_overdue", "(d)", timeout());
    }
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
}

bool Work::await_turn(Clock::time_point deadline) {
  const Sequencer::Ticket ticket = ticket_;
  if (!ticket) return true;
  if (sequencer_->is_calling()) {
    // A callback must not let later calls past, unless the one that it needs is among them.
    const std::lock_guard lock(lock_);
    if (is_started_) return true;
  }
  return sequencer_->await(ticket, deadline, [&] {
    group().heed_signals();
    group().refuse_if_inherited();
  });
}

// Returns whether it has finished.
bool Work::drive(Clock::time_point deadline) {
  std::unique_lock lock(lock_);
  if (is_withdrawn_) renew();
  if (poll()) return true;
  if (is_message_ && deadline == kNoDeadline) transfer_->limit(timeout());
  ++waiters_;
  lock.unlock();
  const Clock::time_point began = Clock::now();
  const double patience =
      deadline == kNoDeadline ? -1 : std::max(0., Seconds(deadline - began).count());
  try {
    while (!transfer_->wait(patience) && patience < 0) continue;
    const bool receives = is_message_ && opType_ != c10d::OpType::SEND;
    if (receives && Clock::now() - began > kLongWait) group().heed_signals();
  } catch (const python_error&) {
    if (group().is_inherited()) throw;
    lock.lock();
    if (--waiters_ == 0 && is_message_) withdraw();
    throw;
  }
  lock.lock();
  --waiters_;
  return poll();
}

// torch's recv and send are an irecv or an isend and its wait, so the program that Ctrl-C has
// interrupted may make the call again, or else wait again. Undoing it serves the first, and `renew`
// the second. Only a thread's latest message's call can be a blocking one.
void Work::withdraw() {
  if (is_finished_ || number_ != *messages_made_ || !transfer_->withdraw()) return;
  is_withdrawn_ = true;
  peers().remove(std::exchange(key_, 0));
}

void Work::abandon() {
  const std::lock_guard lock(lock_);
  withdraw();
}

void Work::renew() {
  is_withdrawn_ = false;
  try {
    if (number_ != *messages_made_) group().throw_from("overtaken");
    start();
  } catch (const std::exception&) {
    settle(std::current_exception());
  }
}

void Work::raise_if_failed() {
  if (!error_) return;
  is_reported_ = true;
  group().raise(error_);
}

// No patience, or one of zero, leaves only the call's own deadline.
bool Work::wait(std::chrono::milliseconds patience) {
  if (!is_finished_ || ticket_) {
    group().refuse_if_inherited();
    const WithoutGil released;
    const bool is_bounded = patience > kNoTimeout && patience < std::chrono::years(100);
    const Clock::time_point deadline = is_bounded ? Clock::now() + patience : kNoDeadline;
    if (is_message_) shared_->collectives.sweep();  // Not after it, as a signal may raise there.
    if (!await_turn(deadline) || !drive(deadline)) {
      group().throw_from("still_under_way", "(d)", Seconds(patience).count());
    }
    if (!is_message_) shared_->sweep();
  }
  synchronize();
  raise_if_failed();
  return true;
}

bool Work::isCompleted() {
  if (is_finished_ && !ticket_) return true;
  group().refuse_if_inherited();
  const WithoutGil released;
  const std::lock_guard lock(lock_);
  if (is_withdrawn_) renew();
  if (poll()) return !future_ || future_->completed();
  if (is_started_ && !std::exchange(is_hurried_, true)) transfer_->hurry();
  return false;
}

int Work::sourceRank() const {
  TORCH_CHECK(is_message_ && opType_ != c10d::OpType::SEND, "only a receive has a source rank");
  const_cast<Work*>(this)->wait();
  return source_;
}

std::vector<at::Tensor> Work::result() {
  wait();
  return call_.results;
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  group().refuse_if_inherited();
  const WithoutGil released;
  // A callback may go on to wait for it, and nothing else would complete it meanwhile.
  const bool is_in_callback = !is_message_ && sequencer_->is_calling();
  if (is_in_callback) await_turn(kNoDeadline), drive(kNoDeadline);
  // DDP's own wait ignores Ctrl-C and loses the errors' types, so the backward pass waits before it
  // does. A message's match may come only after the backward pass.
  const bool is_awaited =
      !is_message_ && !is_in_callback && ::torch::autograd::get_current_graph_task_id() >= 0;

  const std::lock_guard lock(lock_);
  if (future_) return future_;
  std::vector<c10::Device> gpus;
  if (call_.gpu) gpus.push_back(*call_.gpu);
  future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), gpus);
  if (poll()) {
    resolve(is_awaited);  // It has no callbacks yet.
  } else {
    auto undo = c10::make_scope_exit([&] { future_.reset(); });
    if (!sequencer_) sequencer_ = std::make_shared<Sequencer>(std::chrono::seconds(0));
    ticket_ = sequencer_->add([work = self(), is_awaited] {
      try {
        work->drive(kNoDeadline);
      } catch (const std::exception&) {
        const std::lock_guard held(work->lock_);
        if (!work->is_finished_) work->settle(std::current_exception());
      }
      work->resolve(is_awaited);
    });
    undo.release();
  }
  if (is_awaited) {
    ::torch::autograd::Engine::get_default_engine().queue_callback(
        [work = self()] { work->wait(); });
  }
  return future_;
}

void Work::resolve(bool is_awaited) {
  const c10::OptionalStreamGuard on_stream(stream_);
  if (!error_) return future_->markCompleted(c10::IValue(call_.results));
  // torch doesn't tell whether a future is read.
  if (!is_reported_.exchange(true) && !is_awaited) group().log(error_, true);
  future_->setError(group().for_future(error_));
}

}  // namespace coterie::backend
