#include "communicator/deliveries.hpp"

#include <pthread.h>

namespace coterie {

struct Deliveries::State {
  std::atomic<int> under_way = 0;
  std::mutex mutex;
  std::vector<Undelivered> failures;
};

// A forked child has none of the threads, so it starts afresh.
Deliveries::State& Deliveries::state() {
  static State* current =
      (pthread_atfork(nullptr, nullptr, [] { current = new State; }), new State);
  return *current;
}

Deliveries::UnderWay::UnderWay() : state_(state()) { ++state_.under_way; }
Deliveries::UnderWay::~UnderWay() { --state_.under_way; }

void Deliveries::go_on(std::shared_ptr<World> world, Nanos waited, Nanos timeout) {
  os::start_thread("coterie-close", [=, under_way = std::make_shared<UnderWay>()] {
    const auto always = [] { return true; };
    std::vector<Blame> blames = world->deliver(timeout - waited, always);
    world->say_goodbye("", always);
    std::lock_guard lock(state().mutex);
    if (!blames.empty()) state().failures.push_back({std::move(blames), timeout});
  }).detach();
}

bool Deliveries::are_under_way() { return state().under_way > 0; }

std::vector<Undelivered> Deliveries::take_failures() {
  std::lock_guard lock(state().mutex);
  return std::exchange(state().failures, {});
}

}  // namespace coterie
