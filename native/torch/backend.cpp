// How a call is made, and how a backend begins and ends.
#include "torch/backend.hpp"

#include <c10/util/ScopeExit.h>

#include "torch/buffer.hpp"

namespace coterie::backend {
namespace {

// How long the end of a group waits for its futures.
constexpr auto kLinger = std::chrono::seconds(1);

// Guarded by the GIL. Never destroyed, since torch may keep a backend until the process exits.
auto& all_backends = *new std::vector<std::weak_ptr<Shared>>;

double seconds_of(std::chrono::milliseconds time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace

Backend::Backend(std::shared_ptr<Shared> shared, bool shares)
    : c10d::Backend(shared->group.rank, shared->group.size),
      shared_(std::move(shared)),
      shares_(shares) {
  if (all_backends.size() == all_backends.capacity()) {
    std::erase_if(all_backends, [](const auto& each) { return each.expired(); });
  }
  all_backends.push_back(shared_);
}

// torch's wrapper for debugging doesn't pass `shutdown` on in every release.
Backend::~Backend() {
  if (!Py_IsInitialized()) return;
  const WithGil gil;
  const pybind11::error_scope unrelated;
  try {
    shutdown();
  } catch (const std::exception&) {
    shared_->group.log(std::current_exception(), false);
  }
}

c10::intrusive_ptr<Work> Backend::prepare(const Label& label, double timeout, Describe describe) {
  const Unobserved unobserved;
  Call call(shared_->group);
  describe(call);
  return c10::make_intrusive<Work>(shared_, label, std::move(call), timeout);
}

Backend::Handle Backend::collective(const Label& label, std::chrono::milliseconds timeout,
                                    bool blocks, Describe describe) {
  const Group& group = shared_->group;
  Sequencer& sequencer = *shared_->sequencer;
  group.refuse_if_inherited();
  const WithoutGil released;
  c10::intrusive_ptr<Work> work;
  try {
    work = prepare(label, timeout.count() < 0 ? shared_->timeout.load() : seconds_of(timeout),
                   describe);
    if (blocks && sequencer.holds_up_caller()) {
      sequencer.await(sequencer.last(), kNoDeadline, [&] {
        group.heed_signals();
        group.refuse_if_inherited();
      });
    }
    if (!blocks && sequencer.holds_up_caller()) return work->start_in_turn(), work;
  } catch (const std::exception& error) {
    refuse(label, error);
    group.raise(std::current_exception());
  }
  blocks ? work->run() : (shared_->sweep(), work->start());
  return work;
}

// The call uses up its place in the order, or this rank's next would be taken for it.
void Backend::refuse(const Label& label, const std::exception& error) {
  if (shared_->group.is_inherited()) return;
  const auto* const torchs = dynamic_cast<const c10::Error*>(&error);
  const std::string why = torchs ? torchs->what_without_backtrace() : error.what();
  const std::string name = std::strchr(label.title, ':') + 1;
  const auto use_up = [shared = shared_, words = name + "(...), refused: " +
                                                 (why.empty() ? "it was interrupted" : why)] {
    core->refuse(shared->group.communicator, words.c_str());
  };
  shared_->sequencer->holds_up_caller() ? void(shared_->sequencer->add(use_up)) : use_up();
}

Backend::Handle Backend::message(const Label& label, Describe describe) {
  shared_->group.refuse_if_inherited();
  const WithoutGil released;
  try {
    const Clock::time_point began = Clock::now();
    c10::intrusive_ptr<Work> work = prepare(label, -1, describe);
    shared_->sweep();
    work->start();
    if (label.type == c10d::OpType::SEND || Clock::now() - began < kLongWait) return work;
    auto undo = c10::make_scope_exit([&] { work->abandon(); });
    shared_->group.heed_signals();
    return undo.release(), work;
  } catch (const std::exception&) {
    shared_->group.raise(std::current_exception());
  }
}

c10::intrusive_ptr<c10d::Backend::Options> Backend::getBackendOptions() {
  const std::chrono::milliseconds timeout(std::llround(shared_->timeout * 1000));
  return c10::make_intrusive<Options>(getBackendName(), timeout);
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  TORCH_CHECK_VALUE(timeout.count() >= 0, "a timeout can't be negative");
  shared_->timeout = seconds_of(timeout);
}

at::Tensor Backend::allocateTensor(long length, at::TensorOptions options) {
  return shared_tensor(length, options);
}

void Backend::shutdown() {
  if (shared_->group.is_inherited()) return;
  const WithoutGil released;
  Sequencer& sequencer = *shared_->sequencer;
  const auto sweep = c10::make_scope_exit([&] {
    sequencer.await(sequencer.last(), Clock::now() + kLinger, [] {});
    shared_->collectives.sweep_all(), shared_->messages.sweep_all();
  });
  sequencer.await(sequencer.last(), Clock::now() + kLinger, [] {});
  const WithGil gil;
  shared_->group.delegate.call("close");
}

void Backend::abort() {
  {
    const WithGil gil;
    shared_->group.delegate.call("abort");
  }
  shutdown();
}

void Backend::finish_all() {
  const auto all = all_backends;
  const WithoutGil released;
  Sequencer::await_all(Clock::now() + kLinger);
  WithoutGil::stop_daemons(Clock::now() + kLinger);
  for (const auto& each : all) {
    const std::shared_ptr<Shared> shared = each.lock();
    if (!shared || shared->group.is_inherited()) continue;
    shared->collectives.sweep_all(), shared->messages.sweep_all();
  }
}

}  // namespace coterie::backend
