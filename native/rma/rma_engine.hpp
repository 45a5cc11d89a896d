// Both ends of a world's one-sided calls.
#pragma once

#include "rma/origin.hpp"

namespace coterie::rma {

class RmaEngine {
 public:
  // By transport.
  using Keys = std::map<std::string, std::string>;

  explicit RmaEngine(ControlPlane& control)
      : target(std::make_shared<Target>(control)),
        origin(std::make_shared<Origin>(control, *target)),
        control_(control) {}

  // Starts to serve a window. Returns the keys for each member.
  std::vector<Keys> open(const std::shared_ptr<Window>& window);
  // With each member's length, and its keys for this rank. Returns what will carry reads and
  // writes.
  std::vector<std::string> connect(Window& window, const std::vector<std::int64_t>& lengths,
                                   const std::vector<Keys>& keys);
  // Then each member must hear whether this rank refuses it, and if so `disconnect` from this rank.
  std::vector<bool> refusals(Window& window);
  // Leaves all requests to a member to the channels. None may have been made.
  void disconnect(Window& window, int member);
  // No write lands in its array once this has returned.
  void close(Window& window);

  // Ends all that belongs to a group that was closed or aborted.
  void forget(const Membership& membership);
  // Whether all that was sent has reached the other ranks' hosts, or never will.
  bool delivered() { return origin->delivered() && target->delivered(); }
  void shut() { origin->shut(), target->shut(); }

  const std::shared_ptr<Target> target;
  const std::shared_ptr<Origin> origin;

 private:
  ControlPlane& control_;
};

}  // namespace coterie::rma
