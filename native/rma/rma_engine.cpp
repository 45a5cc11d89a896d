#include "rma/rma_engine.hpp"

namespace coterie::rma {

std::vector<RmaEngine::Keys> RmaEngine::open(const std::shared_ptr<Window>& window) {
  std::lock_guard lock(window->changing);
  target->open(window);
  const Membership& membership = *window->membership;
  std::vector<Keys> keys(membership.size());
  for (const Transport* transport : Transport::all()) {
    auto exposure = transport->expose(control_, window->memory.plain(), window->policy.depth);
    if (!exposure) continue;
    for (int member = 0; member < membership.size(); ++member) {
      if (member == membership.member) continue;
      std::string key = exposure->key_for(membership.ranks[member]);
      if (!key.empty()) keys[member][transport->name] = std::move(key);
    }
    window->exposures[transport->name] = std::move(exposure);
  }
  return keys;
}

std::vector<std::string> RmaEngine::connect(Window& window,
                                            const std::vector<std::int64_t>& lengths,
                                            const std::vector<Keys>& keys) {
  std::lock_guard lock(window.changing);
  const Membership& membership = *window.membership;
  std::vector<std::string> transports(membership.size(), "served");
  std::vector<std::unique_ptr<Window::Route>> routes;
  for (int member = 0; member < membership.size(); ++member) {
    Window::Route& route = *routes.emplace_back(std::make_unique<Window::Route>());
    route.length = lengths.at(member);
    for (const auto& [name, exposure] : window.exposures) {
      if (member == membership.member) break;
      const auto key = keys.at(member).find(name);
      auto queue = exposure->connect(membership.ranks[member],
                                     key == keys[member].end() ? std::string() : key->second);
      if (queue && !route.direct) route.direct = std::move(queue), transports[member] = name;
    }
  }
  const auto origin_lock = origin->acquire();
  window.routes = std::move(routes);
  return transports;
}

std::vector<bool> RmaEngine::refusals(Window& window) {
  std::lock_guard lock(window.changing);
  std::vector<bool> refused;
  for (const int rank : window.membership->ranks) {
    refused.push_back(std::ranges::any_of(
        window.exposures, [&](const auto& each) { return each.second->refuses(rank); }));
  }
  return refused;
}

void RmaEngine::disconnect(Window& window, int member) {
  const auto lock = origin->acquire();
  window.routes.at(member)->direct.reset();
}

void RmaEngine::close(Window& window) {
  std::lock_guard lock(window.changing);
  if (window.ending) return;
  SharedFailure ending = origin->ending_of(*window.membership);
  if (!ending) {
    const Blame blame{control_.rank(), Cause::kRevoked, "has closed the window"};
    ending = std::make_shared<Failure>(
        Failure{Failure::Kind::kClosed, kNoCall, {blame}, "a call on a window"});
  }
  origin->close(window, ending);
  for (const auto& [name, exposure] : window.exposures) window.is_sealed &= exposure->seal();
  window.exposures.clear();
}

void RmaEngine::forget(const Membership& membership) {
  for (const auto& window : target->windows_of(membership)) close(*window);
  const SharedFailure ending = origin->ending_of(membership);
  origin->forget(membership, ending);
  target->forget(membership, ending);
}

}  // namespace coterie::rma
