// A call's raw fields. Words are made from them only for an error, a warning or an inquiry.
#pragma once

#include <span>
#include <string>

#include "kernels/dtype.hpp"

namespace coterie {

enum class Kind : std::uint8_t {
  kAllReduce,
  kAllReduceMany,
  kReduce,
  kReduceScatter,
  kScan,
  kAllGather,
  kGather,
  kScatter,
  kBroadcast,
  kAllToAll,
  kShift,
  kExchange,
  kBarrier,
  kSplit,
  kBroadcastObject,
  kAllGatherObject,
  kGatherObject,
  kScatterObject,
  kAllToAllObject,
  kGatherRows,
  kSend,
  kSendObject,
  kRecv,
  kRecvObject,
  kProbe,
  kPut,
  kGet,
  kAccumulate,
  kFetchAdd,
  kCompareSwap,
  kOther = 31,  // it has words of its own, and no row in the statistics
};
constexpr std::size_t kKinds = 32;
// Those of the kinds before kOther, as Python has them.
std::span<const std::string_view> kind_names();

enum class Action : std::uint8_t { kCollective, kSend, kReceive, kProbe, kOneSided };

constexpr Action action_of(Kind kind) {
  if (kind < Kind::kSend) return Action::kCollective;
  if (kind < Kind::kRecv) return Action::kSend;
  if (kind < Kind::kProbe) return Action::kReceive;
  return kind == Kind::kProbe ? Action::kProbe : Action::kOneSided;
}

// The kernels' ops, and then the average, which is a sum and a division.
enum class ReduceOp : std::uint8_t {
  kSum,
  kProd,
  kMin,
  kMax,
  kAny,
  kAll,
  kBitAnd,
  kBitOr,
  kBitXor,
  kAverage
};
constexpr std::string_view kOpNames[] = {"sum", "prod", "min", "max",  "any",
                                         "all", "band", "bor", "bxor", "avg"};

struct Summary {
  static constexpr int kMostAxes = 6;

  void set_array(const DType* type, std::span<const std::int64_t> lengths) {
    dtype = type;
    ndim = lengths.size();
    for (int axis = 0; axis < ndim && axis < kMostAxes; ++axis) shape[axis] = lengths[axis];
  }

  Kind kind = Kind::kOther;
  bool flag = false;  // exclusive, periodic, or any tag
  std::uint8_t ndim = 0, axis = 0, concat_axis = 0;
  ReduceOp op = ReduceOp::kSum;
  int peer = -1;                 // a root or a message's other end; -1 is anyone
  std::int64_t number = 0;       // a tag, the distance of a shift, or the length of a list
  const DType* dtype = nullptr;  // of the input, or of the first in a list
  std::int64_t shape[kMostAxes];
};

// Such as "float32[4, 2]". The length along `any_axis` is a star.
std::string in_words(std::string_view dtype, std::span<const std::int64_t> shape,
                     int any_axis = -1);
// The whole call. A summary has no room for lists, so whoever has them may give their words: those
// of the `input`, and the `counts`.
std::string in_words(const Summary& call, std::string input = "", const std::string& counts = "");

}  // namespace coterie
