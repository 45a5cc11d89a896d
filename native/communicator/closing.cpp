// How a Communicator ends.
#include "communicator/communicator.hpp"

namespace coterie {
namespace {

// How long `close` waits for what was sent to be delivered. A rank that is failing then gives up.
// A link that is cut shows within this time.
constexpr Nanos kDeliveryInClose = 12 * kSecond;

// For waits that poll. The caller steps aside only if there is one, and may break off all of them.
class Lingering {
 public:
  explicit Lingering(Caller& caller) : caller_(caller) {}

  bool may_wait() {
    if (broke_off_) return false;
    caller_.step_aside();
    const Nanos now = os::now();
    if (!since_) since_ = checked_ = now;
    if (now >= checked_ + kTick) checked_ = now, broke_off_ = !caller_.check(now - since_);
    return !broke_off_;
  }

 private:
  Caller& caller_;
  Nanos since_ = 0, checked_ = 0;
  bool broke_off_ = false;
};

}  // namespace

Communicator::~Communicator() {
  if (!is_inherited()) return;
  // Their destructors would join a thread that this process doesn't have.
  new auto(std::move(world_));
  new auto(std::move(collectives_));
}

void Communicator::abort(const std::string& reason) {
  const Use use(*this);
  if (!use) return;
  ControlPlane& control = world_->control();
  {
    std::lock_guard lock(control.mutex);
    control.fail(*membership_->health,
                 {Failure::Kind::kClosed, 0, {{control.rank(), Cause::kAborted, reason}}});
  }
  end_one_sided();
}

void Communicator::end_one_sided() {
  rma::RmaEngine* const engine = world_->rma_engine_if_any();
  if (!engine) return;
  engine->forget(*membership_);
  if (!engine->origin->is_idle()) world_->engage(engine->origin);
}

Undelivered Communicator::deliver(bool is_failing, Caller& caller) {
  const Use use(*this);
  if (!use) return {};
  {
    std::lock_guard lock(world_->control().mutex);
    world_->control().connections().send_gathered();
  }
  Lingering lingering(caller);
  const Nanos limit = is_failing ? std::min(timeout, kDeliveryInClose) : timeout;
  return {world_->deliver(limit, [&] { return lingering.may_wait(); }), limit, is_failing};
}

Undelivered Communicator::close(const std::string& error, Caller& caller) {
  if (is_inherited()) return {};
  std::unique_lock lock(journal::calls.lock);
  if (std::exchange(closing_, true)) return {};
  lock.unlock();
  const std::shared_ptr<World> world = world_;
  const Deliveries::UnderWay under_way;
  Lingering lingering(caller);
  const auto may_wait = [&] { return lingering.may_wait(); };
  const auto linger = [&](const Engine& engine, auto is_busy) {
    if (is_inherited() || !is_busy()) return;
    world->linger(engine, error.empty() ? kGrace : kGraceAfterError,
                  [&] { return is_busy() && may_wait(); });
  };
  Undelivered left{{}, std::min(timeout, kDeliveryInClose)};
  {
    const Use use(*this);
    if (rma::RmaEngine* const rma = world->rma_engine_if_any()) {
      linger(*rma->origin, [&] {
        return (error.empty() && rma->origin->is_transferring(*membership_)) || !rma->delivered();
      });
    }
    linger(*collectives_,
           [&] { return (error.empty() && !collectives_->is_idle()) || membership_->sends; });
    caller.resume();
    if (is_inherited()) return {};  // A signal's handler has forked.
    lock.lock(), closed_ = true, lock.unlock();
    {
      std::lock_guard control_lock(world->control().mutex);
      left.is_failing = !error.empty() || membership_->health->failure;
      world->control().leave(*membership_->health, error, world->has_one_group());
    }
    end_one_sided();
    collectives_->sweep();
    world->messages().forget(*membership_);
    world->engage_messages(false);
  }
  if (!world->close_group()) return left;
  caller.step_aside();
  left.blames = world->deliver(left.timeout, may_wait);
  if (is_inherited()) return {};
  left.goes_on = std::ranges::count(left.blames, Cause::kSlow, &Blame::cause) > 0 &&
                 timeout > left.timeout && !left.is_failing && may_wait();
  left.goes_on ? Deliveries::go_on(world, left.timeout, timeout)
               : world->say_goodbye(error, may_wait);
  return left;
}

void Communicator::release() {
  collectives_->shut();
  std::exchange(world_, nullptr)->release_group();
}

}  // namespace coterie
