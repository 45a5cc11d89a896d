#pragma once

#include <vector>

namespace coterie {

// Some of a world's ranks, so that a loop costs as much as there are of those.
class RankSet {
 public:
  explicit RankSet(int world_size) : has_(world_size) {}

  bool empty() const { return ranks_.empty(); }
  void insert(int rank) {
    if (!has_[rank]) ranks_.push_back(rank), has_[rank] = true;
  }
  // `visit` may insert ranks, and then gets those too.
  template <class Visit>
  void for_each(Visit visit) const {
    for (std::size_t i = 0; i < ranks_.size(); ++i) visit(ranks_[i]);
  }
  // `keeps` is called once for each rank, and must not insert any.
  template <class Keeps>
  void retain(Keeps keeps) {
    std::size_t kept = 0;
    for (const int rank : ranks_) {
      if ((has_[rank] = keeps(rank))) ranks_[kept++] = rank;
    }
    ranks_.resize(kept);
  }

 private:
  std::vector<int> ranks_;
  std::vector<unsigned char> has_;
};

}  // namespace coterie
