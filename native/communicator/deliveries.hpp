// The closing of worlds whose messages have not all reached the other hosts. A process must not
// end while any is under way, on whatever thread.
#pragma once

#include "communicator/world.hpp"

namespace coterie {

// The ranks that lack messages from this one, after a wait of `timeout`.
struct Undelivered {
  std::vector<Blame> blames;
  Nanos timeout = 0;
  bool is_failing = false;  // the program has another error to deal with
  bool goes_on = false;     // in the background
};

class Deliveries {
  struct State;

 public:
  class UnderWay {
   public:
    UnderWay();
    UnderWay(const UnderWay&) = delete;
    ~UnderWay();

   private:
    State& state_;
  };

  // Has a thread wait out the rest of `timeout` for a closed world's messages, and then end it.
  static void go_on(std::shared_ptr<World> world, Nanos waited, Nanos timeout);
  static bool are_under_way();
  static std::vector<Undelivered> take_failures();

 private:
  static State& state();
};

}  // namespace coterie
