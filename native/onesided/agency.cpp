#include "onesided/agency.hpp"

namespace coterie::onesided {

std::vector<Agency::Keys> Agency::open(const std::shared_ptr<Window>& window) {
  std::lock_guard lock(window->changing);
  target->open(window);
  const Roster& roster = *window->roster;
  std::vector<Keys> keys(roster.size());
  for (const Carrier* carrier : Carrier::all()) {
    auto exposure = carrier->expose(node_, window->memory.plain(), window->policy.depth);
    if (!exposure) continue;
    for (int member = 0; member < roster.size(); ++member) {
      if (member == roster.member) continue;
      std::string key = exposure->key_for(roster.ranks[member]);
      if (!key.empty()) keys[member][carrier->name] = std::move(key);
    }
    window->exposures[carrier->name] = std::move(exposure);
  }
  return keys;
}

std::vector<std::string> Agency::connect(Window& window, const std::vector<std::int64_t>& lengths,
                                         const std::vector<Keys>& keys) {
  std::lock_guard lock(window.changing);
  const Roster& roster = *window.roster;
  std::vector<std::string> routes(roster.size(), "served");
  std::vector<std::unique_ptr<Window::Link>> links;
  for (int member = 0; member < roster.size(); ++member) {
    Window::Link& link = *links.emplace_back(std::make_unique<Window::Link>());
    link.length = lengths.at(member);
    for (const auto& [name, exposure] : window.exposures) {
      if (member == roster.member) break;
      const auto key = keys.at(member).find(name);
      auto queue = exposure->connect(roster.ranks[member],
                                     key == keys[member].end() ? std::string() : key->second);
      if (queue && !link.direct) link.direct = std::move(queue), routes[member] = name;
    }
  }
  const auto entered = origin->enter();
  window.links = std::move(links);
  return routes;
}

void Agency::close(Window& window) {
  std::lock_guard lock(window.changing);
  if (window.ending) return;
  SharedFailure ending = origin->ending_of(*window.roster);
  if (!ending) {
    const Blame blame{node_.rank(), Cause::kRevoked, "has closed the window"};
    ending = std::make_shared<Failure>(
        Failure{Failure::Kind::kClosed, kNoCall, {blame}, "a call on a window"});
  }
  origin->close(window, ending);
  for (const auto& [name, exposure] : window.exposures) window.is_sealed &= exposure->seal();
  window.exposures.clear();
}

void Agency::forget(const Roster& roster) {
  for (const auto& window : target->windows_of(roster)) close(*window);
  const SharedFailure ending = origin->ending_of(roster);
  origin->forget(roster, ending);
  target->forget(roster, ending);
}

}  // namespace coterie::onesided
