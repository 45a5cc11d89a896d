// What the groups of one world share: the control plane, the message engine and the service thread.
#pragma once

#include "engine/collectives.hpp"
#include "engine/wait.hpp"
#include "rma/rma_engine.hpp"

namespace coterie {

// The service thread never takes the GIL. It answers the other ranks, and moves along the calls
// that no thread is waiting for.
class World {
 public:
  World(int rank, const tls::Key& key, std::vector<os::Address> addresses,
        std::vector<os::Fd> listeners, bool crowded, verbs::Fabric fabric);
  ~World() { stop(); }

  ControlPlane& control() { return control_; }
  Messages& messages() { return *messages_; }
  ChannelPool& channels() { return channels_; }
  // Begins with the first one-sided call, and costs nothing until then. Both need the GIL.
  rma::RmaEngine& rma_engine();
  rma::RmaEngine* rma_engine_if_any() { return rma_engine_.get(); }
  Patience patience() const { return patience_; }

  // Has the service thread drive an engine until it is idle.
  //
  // Waking that thread costs more than a small call does, and is in vain if the caller goes on to
  // wait for the call. So while calls keep coming it only naps, and is woken for `urgent` ones.
  template <class Kind>
  void engage(const std::shared_ptr<Kind>& engine, bool urgent = true) {
    using enum Engine::Attention;
    if (engine->attention.exchange(kEngagedAgain) == kAsleep || urgent) wake_for(engine);
  }
  void engage_messages(bool urgent = true) { engage(messages_, urgent); }
  // Whether the program's last large calls were waited for at once, as its next may then be.
  std::atomic<bool> waits_at_once = false;
  std::atomic<Nanos> large_call_began = 0;  // the latest, unless a wait has followed it

  // Waits, for a bounded time, while `busy` holds and `engine` or the message engine has got
  // anywhere within `patience`.
  void linger(const Engine& engine, Nanos patience, const std::function<bool()>& busy);
  // Waits until the other hosts have all messages that were sent, and returns the ranks that still
  // lack some after `timeout`, or that can't be reached.
  std::vector<Blame> deliver(Nanos timeout, const std::function<bool()>& may_wait);
  // A group is closed and is released, in either order: a thread that is still in one of its calls
  // releases it, and at the interpreter's exit may never get to. So the last close delivers what
  // was sent and says goodbye, and the world ends after the last of either.
  void add_group() { ++groups_, holds_ += 2; }
  bool has_no_group() const { return groups_ == 0; }
  bool has_one_group() const { return groups_ == 1; }
  // Returns whether it was the last. Then `say_goodbye` must follow.
  bool close_group();
  void say_goodbye(const std::string& error, const std::function<bool()>& may_wait);
  void release_group();

 private:
  void wake_for(std::shared_ptr<Engine> engine);
  void serve();
  Nanos drive_engines();
  void stop();

  ControlPlane control_;
  const std::shared_ptr<Messages> messages_;
  ChannelPool channels_{control_, *messages_};
  std::unique_ptr<rma::RmaEngine> rma_engine_;
  const Patience patience_;
  std::atomic<int> groups_ = 0, holds_ = 0;

  std::mutex engaged_mutex_;
  std::set<std::shared_ptr<Engine>> engaged_;
  std::shared_ptr<Engine> resident_;  // which other ranks can give work, and so engage
  std::atomic<bool> stopping_ = false;
  Nanos last_move_ = 0;
  std::thread service_;
};

}  // namespace coterie
