#pragma once

#include <c10/util/intrusive_ptr.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <vector>

namespace coterie::backend {

// Keeps the calls that are under way, whether or not the program does, and finishes those that
// nobody waits for: programs expect a barrier to complete them. A `Work` has `poll()`, which
// finishes it if it is done, and that removes it from here.
template <class Work>
class Unfinished {
 public:
  using Key = std::uint64_t;

  // It must be removed by a caller that has a reference to it.
  Key add(c10::intrusive_ptr<Work> work) {
    std::lock_guard lock(mutex_);
    works_.emplace_hint(works_.end(), ++last_, std::move(work));
    count_ = works_.size();
    return last_;
  }

  void remove(Key key) {
    std::unique_lock lock(mutex_);
    const auto removed = works_.extract(key);
    count_ = works_.size();
    lock.unlock();
  }

  // Collectives finish in order, but messages don't. So all are looked at whenever they have become
  // twice as many.
  void sweep() {
    if (count_ >= crowd_) return sweep_all();
    while (count_ > 0) {
      std::unique_lock lock(mutex_);
      if (works_.empty()) return;
      const c10::intrusive_ptr<Work> oldest = works_.begin()->second;
      lock.unlock();
      if (!oldest->poll()) return;
    }
  }

  void sweep_all() {
    std::vector<c10::intrusive_ptr<Work>> all;
    std::unique_lock lock(mutex_);
    for (const auto& [key, work] : works_) all.push_back(work);
    lock.unlock();
    for (const auto& work : all) work->poll();
    crowd_ = std::max(kLeastCrowd, 2 * count_);
  }

 private:
  static constexpr std::size_t kLeastCrowd = 16;

  std::mutex mutex_;
  std::map<Key, c10::intrusive_ptr<Work>> works_;
  Key last_ = 0;
  std::atomic<std::size_t> count_ = 0, crowd_ = kLeastCrowd;
};

}  // namespace coterie::backend
