// Finds the oldest message that a receive wants, and the oldest receive that wants a message.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <unordered_map>

#include "os/hash.hpp"
#include "os/list.hpp"

namespace coterie {

// What a receive asks for. A message's has no wildcard.
struct Selector {
  enum Wildcards : std::uint8_t { kNone = 0, kAnySource = 1, kAnyTag = 2, kBoth = 3 };

  std::uint64_t group;
  std::int64_t tag;  // 0 if any
  int source;        // 0 if any
  Wildcards wildcards = kNone;

  Selector widened(int to) const {
    return {group, to & kAnyTag ? 0 : tag, to & kAnySource ? 0 : source, Wildcards(to)};
  }
  bool selects(const Selector& message) const { return message.widened(wildcards) == *this; }
  bool operator==(const Selector&) const = default;
};

// Things with a `selector` and an `order`, oldest first. A short queue is searched from its start.
// A longer one gets a hash table for each use of wildcards that a search needs.
template <class T>
class MatchQueue {
 public:
  const List<T>& all() const { return all_; }
  bool contains(const T& thing) const { return thing.list == &all_; }

  // One that comes back returns to its place.
  void insert(T& thing) {
    T* previous = all_.back();
    while (previous && previous->order > thing.order) previous = previous->previous;
    all_.insert_after(previous, thing);
    for (int wildcards = 0; is_indexed_ && wildcards <= Selector::kBoth; ++wildcards) {
      if (tables_[wildcards]) enter(wildcards, thing);
    }
  }

  void erase(T& thing) {
    all_.erase(thing);
    if (!is_indexed_) return;
    if (all_.empty()) return tables_ = {}, void(is_indexed_ = false);
    for (int wildcards = 0; wildcards <= Selector::kBoth; ++wildcards) {
      if (!tables_[wildcards] || !belongs(wildcards, thing)) continue;
      const auto bucket = tables_[wildcards]->find(thing.selector.widened(wildcards));
      if (bucket == tables_[wildcards]->end()) continue;  // there was no memory to enter it
      bucket->second.erase(thing.order);
      if (bucket->second.empty()) tables_[wildcards]->erase(bucket);
    }
  }

  // In a queue of messages.
  T* selected_by(const Selector& receive) {
    if (all_.size() > kLongestSearched) return oldest(receive);
    T* each = all_.front();
    while (each && !receive.selects(each->selector)) each = each->next;
    return each;
  }

  // In a queue of receives.
  T* selecting(const Selector& message) {
    T* found = nullptr;
    if (all_.size() <= kLongestSearched) {
      for (found = all_.front(); found && !found->selector.selects(message);) found = found->next;
      return found;
    }
    for (int wildcards = 0; wildcards <= Selector::kBoth; ++wildcards) {
      T* const each = oldest(message.widened(wildcards));
      if (each && (!found || each->order < found->order)) found = each;
    }
    return found;
  }

 private:
  static constexpr std::size_t kLongestSearched = 32;

  struct Hasher {
    std::size_t operator()(const Selector& key) const {
      return Hash().add(key.group).add(key.tag).add(key.source).value();
    }
  };
  using Table = std::unordered_map<Selector, std::map<std::uint64_t, T*>, Hasher>;

  static bool belongs(int wildcards, const T& thing) {
    return T::kIsMessage || thing.selector.wildcards == wildcards;
  }
  void enter(int wildcards, T& thing) {
    if (!belongs(wildcards, thing)) return;
    auto& bucket = (*tables_[wildcards])[thing.selector.widened(wildcards)];
    bucket.emplace_hint(bucket.end(), thing.order, &thing);
  }
  T* oldest(const Selector& key) {
    std::optional<Table>& table = tables_[key.wildcards];
    if (!table) {
      table.emplace(), is_indexed_ = true;
      all_.for_each([&](T& each) { enter(key.wildcards, each); });
    }
    const auto bucket = table->find(key);
    return bucket == table->end() || bucket->second.empty() ? nullptr
                                                            : bucket->second.begin()->second;
  }

  List<T> all_;
  bool is_indexed_ = false;
  std::array<std::optional<Table>, 4> tables_;
};

}  // namespace coterie
