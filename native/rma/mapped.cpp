// Windows in shared arrays. A rank on the same host copies to and from them itself.
#include <thread>

#include "kernels/dtype.hpp"
#include "rma/copier.hpp"
#include "rma/memory.hpp"

namespace coterie::rma {
namespace {

// A close waits this long for a peer to finish its copy, and then takes it to be frozen.
constexpr Nanos kPatience = 100 * kMillisecond;
// A chain that writes this much would only push this rank's own data out of its cache.
constexpr std::size_t kLeastStreamed = 512 << 10;
// Beyond this many elements, the owner's vector loop makes up for the wake of its service thread.
constexpr std::size_t kMostAccumulated = 256;

// Offsets in the owner's arena, and the latch's counts when the window was made.
struct MappedKey {
  std::uint64_t data, size, latch, gate, closings, retirements;
};

class LatchGuard {
 public:
  explicit LatchGuard(Latch& latch) : latch_(latch) { ++latch_.inside; }
  ~LatchGuard() { --latch_.inside; }

 private:
  Latch& latch_;
};

class MappedQueue final : public Queue {
 public:
  MappedQueue(ArenaView& arena, const MappedKey& key, std::size_t depth)
      : key_(key),
        depth_(depth),
        data_(arena.at(key.data, key.size)),
        latch_(*reinterpret_cast<Latch*>(arena.at(key.latch, sizeof(Latch)))),
        gate_(*reinterpret_cast<Latch*>(arena.at(key.gate, sizeof(Latch)))) {}

  Limits limits() const override { return {depth_, depth_, 1 << 20}; }
  bool carries(Verb verb, std::size_t size) const override {
    return Queue::carries(verb, size) || (is_atomic(verb) && is_word(data_, size));
  }
  std::uint64_t poll() override { return done_; }

  std::size_t post(std::span<const Request> chain) override {
    // The owner counts a closing and then looks who is inside, so one of the two sees the other.
    const LatchGuard guard(latch_);
    if (latch_.closings != key_.closings) {
      throw QueueError(QueueError::Kind::kRevoked, "has closed the window");
    }
    check_shared();
    std::size_t count = 0, written = 0;
    for (const Request& request : chain) written += request.verb == Verb::kWrite ? request.size : 0;
    Copier copier(written >= kLeastStreamed);
    for (; count < chain.size() && perform(chain[count], copier); ++count) {
      if (chain[count].signalled) done_ = chain[count].number;
    }
    copier.finish();
    std::atomic_thread_fence(std::memory_order_seq_cst);
    check_shared();  // or else all that went to pages that the owner no longer sees
    return count;
  }

  bool apply(const Request& request) override {
    if (request.verb != Verb::kWrite && request.verb != Verb::kRead) {
      const std::size_t item = DType::of(request.type).itemsize;
      if (!is_word(data_, item) || request.size > kMostAccumulated * item) return false;
    }
    // As in `post`. The counts never go back, so `post` then throws for the same request.
    const LatchGuard guard(latch_);
    if (latch_.closings != key_.closings || latch_.retirements != key_.retirements) return false;
    Copier copier;
    if (!perform(request, copier)) return false;
    copier.finish();
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return latch_.retirements == key_.retirements;
  }

 private:
  void check_shared() const {
    if (latch_.retirements == key_.retirements) return;
    throw QueueError(QueueError::Kind::kRevoked,
                     "has taken the window's array out of shared memory, to be safe from a rank "
                     "that froze or died while it used the array");
  }

  bool perform(const Request& request, Copier& copier) {
    if (request.offset + request.size > key_.size) {
      throw QueueError(QueueError::Kind::kBroken, "a request lies outside the window");
    }
    std::byte* const remote = data_ + request.offset;
    if (request.verb == Verb::kWrite) return copier.add(remote, request.local, request.size), true;
    if (request.verb == Verb::kRead) return copier.add(request.local, remote, request.size), true;
    copier.finish();
    if (gate_.reducing) return false;  // first, so that trying again doesn't slow the owner
    const LatchGuard guard(gate_);
    if (gate_.reducing) return false;
    if (request.verb == Verb::kAccumulate) {
      update_each(remote, request.size, request.type, request.op, request.local);
    } else {
      update(remote, request.size, request.type, request.verb, request.local + request.size,
             request.local);
    }
    return true;
  }

  const MappedKey key_;
  const std::size_t depth_;
  std::byte* const data_;
  Latch &latch_, &gate_;
  std::uint64_t done_ = 0;
};

class MappedExposure final : public Exposure {
 public:
  MappedExposure(ControlPlane& control, std::span<std::byte> memory, std::size_t depth)
      : control_(control), memory_(memory), depth_(depth) {
    const auto locate = [](const Latch* latch) {
      return Arena::get().locate(reinterpret_cast<const std::byte*>(latch), sizeof(Latch)).value();
    };
    MappedKey key{0,
                  memory.size(),
                  locate(latch_),
                  locate(latches_.gate),
                  latch_->closings,
                  latch_->retirements};
    const auto offset =
        Arena::get().lease(memory.data(), memory.size(), this, [this] { ++latch_->retirements; });
    if (!offset) return;
    key.data = *offset;
    key_.assign(reinterpret_cast<const char*>(&key), sizeof key);
  }

  ~MappedExposure() override { seal(); }

  bool seal() override {
    if (is_sealed_) return *is_sealed_;
    is_sealed_ = true;
    ++latch_->closings;
    for (const Nanos end = os::now() + kPatience; latch_->inside && os::now() < end;) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    const bool vacant = latch_->inside == 0;
    if (!vacant && !key_.empty()) is_sealed_ = Arena::get().retire(memory_.data(), memory_.size());
    Arena::get().end_lease(this);
    if (vacant) latches_.give_back(latch_);
    return *is_sealed_;
  }

  std::string key_for(int rank) override { return control_.peer(rank).local ? key_ : ""; }

  std::unique_ptr<Queue> connect(int rank, const std::string& text) override {
    MappedKey key;
    if (text.size() != sizeof key) return nullptr;
    std::memcpy(&key, text.data(), sizeof key);
    std::lock_guard lock(control_.mutex);
    if (!control_.peer(rank).arena) control_.local_links().receive();  // its hello may be waiting
    ArenaView* const arena = control_.peer(rank).arena.get();
    return arena ? std::make_unique<MappedQueue>(*arena, key, depth_) : nullptr;
  }

 private:
  ControlPlane& control_;
  const std::span<std::byte> memory_;
  const std::size_t depth_;
  Latches& latches_ = Latches::get();
  Latch* const latch_ = latches_.take();
  std::string key_;
  std::optional<bool> is_sealed_;
};

const Transport mapped{"mapped",
                       [](ControlPlane& control, std::span<std::byte> memory,
                          std::size_t depth) -> std::unique_ptr<Exposure> {
                         return std::make_unique<MappedExposure>(control, memory, depth);
                       }};

}  // namespace
}  // namespace coterie::rma
