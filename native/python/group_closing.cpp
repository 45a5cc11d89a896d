// How a Group ends.
#include "python/group.hpp"
#include "python/signals.hpp"

namespace coterie {
namespace {

// How long `close` waits for what was sent to be delivered. A rank that is failing then gives up.
// A link that is cut shows within this time.
constexpr Nanos kDeliveryInClose = 12 * kSecond;

// Lets a signal cut short a wait that is made without the GIL.
class Interruptible {
 public:
  bool may_wait() {
    if (!interruption_ && os::now() >= next_check_ && is_main_thread()) {
      gil.take();
      if (PyErr_CheckSignals() < 0) interruption_.emplace();
      gil.drop();
      next_check_ = os::now() + kTick;
    }
    return !interruption_;
  }
  void finish() {
    gil.take();
    if (interruption_) throw std::move(*interruption_);
  }

 private:
  std::optional<Interruption> interruption_;
  Nanos next_check_ = os::now() + kTick;

 public:
  Gil gil;  // last, so that the GIL is back before the interruption is destroyed
};

}  // namespace

nb::object to_python(const Undelivered& left) {
  return nb::make_tuple(to_python(left.blames), left.timeout * 1e-9, left.is_failing, left.goes_on);
}

std::vector<Undelivered> finish_deliveries() {
  Interruptible waiting;
  waiting.gil.drop();
  while (Deliveries::are_under_way() && waiting.may_wait()) {
    Completions::sleep(Completions::count(), os::now() + 5 * kMillisecond);
  }
  waiting.finish();
  return Deliveries::take_failures();
}

Group::~Group() {
  const nb::error_scope unrelated;
  try {
    const Deliveries::UnderWay until_reported;
    if (const Undelivered left = close(""); !left.blames.empty()) {
      nb::module_::import_("coterie._delivery").attr("report")(to_python(left));
    }
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("closing a group that was dropped");
  }
  if (is_inherited()) {
    // Their destructors would join a thread that this process doesn't have.
    new auto(std::move(world_));
    new auto(std::move(collectives_));
  }
}

void Group::abort(const std::string& reason) {
  if (closed_ || is_inherited()) return;
  ControlPlane& control = world_->control();
  {
    std::lock_guard lock(control.mutex);
    control.fail(*membership_->health,
                 {Failure::Kind::kClosed, 0, {{control.rank(), Cause::kAborted, reason}}});
  }
  end_one_sided(*world_);
}

void Group::end_one_sided(World& world) {
  rma::RmaEngine* const rma_engine = world.rma_engine_if_any();
  if (!rma_engine) return;
  rma_engine->forget(*membership_);
  world.engage(rma_engine->origin);
}

Undelivered Group::deliver(bool is_failing) {
  if (closed_ || is_inherited()) return {};
  const std::shared_ptr<World> world = world_;
  Interruptible waiting;
  waiting.gil.drop();
  const Nanos limit = is_failing ? std::min(timeout, kDeliveryInClose) : timeout;
  Undelivered left{world->deliver(limit, [&] { return waiting.may_wait(); }), limit, is_failing};
  waiting.finish();
  return left;
}

Undelivered Group::close(const std::string& error) {
  if (is_inherited() || std::exchange(closing_, true)) return {};
  const std::shared_ptr<World> world = world_;
  const Deliveries::UnderWay under_way;
  // A signal is raised once the group is closed.
  Interruptible waiting;
  Gil& gil = waiting.gil;
  const auto may_wait = [&] { return waiting.may_wait(); };
  Undelivered left;
  rma::RmaEngine* const rma_engine = world->rma_engine_if_any();
  gil.drop();
  if (rma_engine) {
    world->linger(*rma_engine->origin, error.empty() ? kGrace : kGraceAfterError, [&] {
      return may_wait() && ((error.empty() && rma_engine->origin->is_transferring(*membership_)) ||
                            !rma_engine->delivered());
    });
  }
  world->linger(*collectives_, error.empty() ? kGrace : kGraceAfterError, [&] {
    return may_wait() && ((error.empty() && !collectives_->is_idle()) ||
                          world->messages().is_sending(*membership_));
  });
  gil.take();
  closed_ = true;
  {
    std::lock_guard lock(world->control().mutex);
    left.is_failing = !error.empty() || membership_->health->failure;
    left.timeout = std::min(timeout, kDeliveryInClose);
    world->control().leave(*membership_->health, error, world->has_one_group());
  }
  end_one_sided(*world);
  world->messages().forget(*membership_);
  world->engage_messages();
  if (!collectives_->is_direct()) release();
  cache.clear();
  gil.drop();
  if (world->close_group()) {
    left.blames = world->deliver(left.timeout, may_wait);
    left.goes_on = std::ranges::count(left.blames, Cause::kSlow, &Blame::cause) > 0 &&
                   timeout > left.timeout && !left.is_failing && may_wait();
    left.goes_on ? Deliveries::go_on(world, left.timeout, timeout)
                 : world->say_goodbye(error, may_wait);
  }
  waiting.finish();
  return left;
}

void Group::release() {
  collectives_->shut();
  const std::shared_ptr<World> world = std::move(world_);
  Gil gil;
  gil.drop();
  world->release_group();
}

}  // namespace coterie
