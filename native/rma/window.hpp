// A window as one rank knows it. Each end has its own part of it.
#pragma once

#include "rma/flow_control.hpp"

namespace coterie::rma {

struct Window {
  // The way to one member's array.
  struct Route {
    std::int64_t length = 0;
    std::unique_ptr<Queue> direct;            // until flow control takes it
    std::optional<FlowControl> flow_control;  // from the first use
    SharedFailure failure;
    std::uint64_t news = 0;  // the control plane's count when the member was last known to be there
  };

  Window(std::uint64_t identity, std::shared_ptr<Membership> group, Memory own, std::size_t depth)
      : id(identity), membership(std::move(group)), memory(std::move(own)), policy{depth} {}

  const std::uint64_t id;
  const std::shared_ptr<Membership> membership;
  const Memory memory;

  // Held while it is being connected or closed.
  std::mutex changing;
  std::map<std::string, std::unique_ptr<Exposure>> exposures;
  bool is_sealed = true;  // see Exposure::seal

  // Under the origin's lock.
  Policy policy;
  std::vector<std::unique_ptr<Route>> routes;  // by member

  // Under the target's lock. Ranks are numbered as in the world.
  std::map<std::pair<int, std::int64_t>, std::uint64_t> notifications;  // by rank and tag
  std::map<int, Blame> quits;  // ranks that have closed it, or given up a transfer
  std::set<int> dropped;       // ranks that make no more calls on it, but still serve it

  // Set under both.
  SharedFailure ending;
};

}  // namespace coterie::rma
