#include "journal/summary.hpp"

#include <algorithm>

namespace coterie {
namespace {

constexpr std::size_t kLongestArguments = 300;

constexpr std::string_view kKindNames[] = {"all_reduce",
                                           "all_reduce_many",
                                           "reduce",
                                           "reduce_scatter",
                                           "scan",
                                           "all_gather",
                                           "gather",
                                           "scatter",
                                           "broadcast",
                                           "all_to_all",
                                           "shift",
                                           "exchange",
                                           "barrier",
                                           "split",
                                           "broadcast_object",
                                           "all_gather_object",
                                           "gather_object",
                                           "scatter_object",
                                           "all_to_all_object",
                                           "gather_rows",
                                           "send",
                                           "send_object",
                                           "recv",
                                           "recv_object",
                                           "probe",
                                           "put",
                                           "get",
                                           "accumulate",
                                           "fetch_add",
                                           "compare_swap"};

std::string input_of(const Summary& call) {
  const std::string count = std::to_string(call.number);
  if (call.kind == Kind::kExchange) return "to " + count + (call.number == 1 ? " rank" : " ranks");
  if (call.kind == Kind::kAllToAll && !call.dtype) return "a list of arrays";
  if (!call.dtype) return call.kind == Kind::kAllReduceMany ? "[]" : "None";
  const std::size_t known = std::min<int>(call.ndim, Summary::kMostAxes);
  std::string words = in_words(call.dtype->name, {call.shape, known});
  if (known < call.ndim) words.insert(words.size() - 1, ", ...");
  if (call.kind != Kind::kAllReduceMany) return words;
  return "[" + words +
         (call.number > 1 ? ", and " + std::to_string(call.number - 1) + " more]" : "]");
}

}  // namespace

std::span<const std::string_view> kind_names() { return kKindNames; }

std::string in_words(std::string_view dtype, std::span<const std::int64_t> shape, int any_axis) {
  std::string words = std::string(dtype) + "[";
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (axis) words += ", ";
    words += axis == any_axis ? "*" : std::to_string(shape[axis]);
  }
  return words + "]";
}

std::string in_words(const Summary& call, std::string input, const std::string& counts) {
  using enum Kind;
  const std::string called(kKindNames[static_cast<int>(call.kind)]);
  if (call.kind >= kPut) return called + " on the window of rank " + std::to_string(call.peer);
  const auto is = [&](auto... kinds) { return ((call.kind == kinds) || ...); };
  std::string words;
  const auto add = [&](std::string_view name, std::string_view value) {
    words.append(words.empty() ? "" : ", ").append(name).append(value);
  };
  const auto number = [](std::int64_t value, bool is_none = false) {
    return is_none ? "None" : std::to_string(value);
  };

  if (call.kind <= kExchange || is(kSend)) add("", input.empty() ? input_of(call) : input);
  if (call.kind <= kScan) add("op=", kOpNames[static_cast<int>(call.op)]);
  if (is(kReduce, kGather, kScatter, kBroadcast, kBroadcastObject, kGatherObject, kScatterObject)) {
    add("root=", number(call.peer));
  }
  if (!counts.empty()) add("counts=", counts);
  if (is(kAllToAll) && call.axis != call.concat_axis) {
    add("split=", number(call.axis)), add("concat=", number(call.concat_axis));
  } else if (is(kAllGather, kGather, kAllToAll) && call.dtype) {
    add("axis=", number(call.axis));
  }
  if (is(kShift)) add("by=", number(call.number));
  if (is(kScan, kShift)) add(is(kScan) ? "exclusive=" : "periodic=", call.flag ? "True" : "False");
  if (call.kind >= kSend) {
    add(is(kSend, kSendObject) ? "dst=" : "src=", number(call.peer, call.peer < 0));
    add("tag=", number(call.number, call.flag));
  }
  if (words.size() > kLongestArguments) words.replace(kLongestArguments, words.npos, "...");
  return called + "(" + words + ")";
}

}  // namespace coterie
