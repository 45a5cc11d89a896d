// The results of the collectives.
#include <Python.h>
#include <marshal.h>

#include "python/bound_call.hpp"
#include "python/hooks.hpp"
#include "python/method.hpp"

namespace coterie {
namespace {

using enum Kind;

constinit Hook unpack_in_python("coterie._arrivals", "unpack");

template <class Make>
nb::object list_of(std::size_t count, Make make) {
  nb::object list = checked(PyList_New(count));
  // It is not whole while `make` runs Python code.
  PyObject_GC_UnTrack(list.ptr());
  for (std::size_t i = 0; i < count; ++i)
    PyList_SET_ITEM(list.ptr(), i, nb::object(make(i)).release().ptr());
  PyObject_GC_Track(list.ptr());
  return list;
}

}  // namespace

COTERIE_HOT nb::object BoundCollective::make_result(nb::handle self) {
  request.check_fit();
  if (request.call.kind == kSplit) return split_result(self);
  if (!finish && !request.ran_exact_part) [[likely]]
    return plain_result();
  return result_from_python(self);
}

nb::object BoundCollective::result_from_python(nb::handle self) {
  Untraced untraced;
  untraced.begin();
  if (request.call.exact.empty()) return finish(plain_result());
  if (!request.ran_exact_part) return finish(plain_result(), nb::none());
  const nb::object everyone = list_of(request.rest.back().out_blocks.size(), [&](int member) {
    const auto share = request.exact_from(member);
    return checked(
        PyMarshal_ReadObjectFromString(reinterpret_cast<const char*>(share.data()), share.size()));
  });
  const nb::object inexact = request.call.kind == kAllReduceMany ? plain_result() : nb::none();
  if (finish) return finish(inexact, everyone);
  // The binding has read these numbers itself. Python does so again, for what it makes of them.
  const nb::object again = method->ask_python(self, *with_numbers_);
  return nb::cast<Prepared&>(again).call->finish(inexact, everyone);
}

COTERIE_HOT nb::object BoundCollective::plain_result() {
  const CollectiveCall& call = request.call;
  switch (call.kind) {
    case kAllReduce:
    case kReduce:
    case kReduceScatter:
    case kScan:
    case kBarrier:
      return request.receives() ? result_in(target_, call.out) : nb::none();
    case kAllReduceMany:
      return many_result();
    case kAllGather:
    case kGather:
    case kAllToAll:
      return call.in ? rows_result() : list_result();
    case kBroadcast:
    case kScatter:
    case kShift:
      return !request.receives() ? nb::none()
             : call.out          ? result_in(target_, call.out)
                                 : arrival(0);
    case kExchange:
      return exchange_result();
    default:
      return objects_result();
  }
}

nb::object BoundCollective::many_result() {
  return list_of(targets_.size(),
                 [&](std::size_t i) { return result_in(targets_[i], request.call.outs[i]); });
}

nb::object BoundCollective::exchange_result() {
  const CollectiveCall& call = request.call;
  nb::dict by_source;
  for (std::size_t i = 0; i < call.sources.size(); ++i) {
    by_source[nb::int_(call.sources[i])] =
        targets_.empty() ? arrival(i) : result_in(targets_[i], call.outs[i]);
  }
  return by_source;
}

nb::handle BoundCollective::memory() {
  if (!memory_) memory_ = owner_of(request.take_memory());
  return memory_;
}

nb::object BoundCollective::arrival(std::size_t i) {
  const auto [described, data, size] = request.arrival(i);
  if (raw) return bytes_in(memory(), data, size);
  if (nb::object value = unpack(described, memory(), data, size, origin_)) return value;
  return unpack_in_python(nb::bytes(described.data(), described.size()),
                          bytes_in(memory(), data, size),
                          origin_ ? nb::cast(int{*origin_}) : nb::none());
}

nb::object BoundCollective::rows_result() {
  const CollectiveCall& call = request.call;
  if (!request.receives())
    return call.loose ? nb::object(nb::make_tuple(nb::none(), nb::none())) : nb::none();
  if (call.out && !call.loose) return result_in(target_, call.out);
  const Dims shape = request.joined_shape();
  nb::object rows;
  if (call.out) {
    rows = start_of(target_, call.out, shape[call.concat_axis], call.concat_axis);
  } else {
    auto* const data = static_cast<std::byte*>(PyCapsule_GetPointer(memory().ptr(), nullptr));
    rows = wrap(array_in(memory(), data, dtype_, shape), *call.in.dtype, call.in.origin);
  }
  if (!call.loose) return rows;
  const auto counts = request.row_counts();
  return nb::make_tuple(rows,
                        list_of(counts.size(), [&](std::size_t i) { return nb::int_(counts[i]); }));
}

nb::object BoundCollective::list_result() {
  const CollectiveCall& call = request.call;
  const nb::object arrays = list_of(request.arrival_count(), [&](std::size_t i) {
    return targets_.empty() ? arrival(i) : result_in(targets_[i], call.outs[i]);
  });
  if (!call.loose) return arrays;
  return nb::make_tuple(arrays, list_of(request.arrival_count(), [&](std::size_t i) {
                          const descriptor::Fields fields(request.arrival(i).descriptor);
                          return nb::int_(fields.shape.empty() ? 1 : fields.shape[0]);
                        }));
}

nb::object BoundCollective::split_result(nb::handle self) {
  if (PyTuple_GET_ITEM(object_, 0) == Py_None) return nb::none();
  const nb::object choices = objects_result();
  const auto color = [&](std::size_t member) { return nb::object(choices[member][0]); };
  const nb::object own = color(request.planner().rank);
  std::vector<std::pair<nb::object, int>> keyed;
  for (int member = 0; member < request.planner().size; ++member) {
    if (color(member).equal(own)) keyed.emplace_back(choices[member][1], member);
  }
  std::ranges::stable_sort(keyed, [](const auto& a, const auto& b) { return a.first < b.first; });
  const nb::tuple members(
      list_of(keyed.size(), [&](std::size_t i) { return nb::int_(keyed[i].second); }));
  static const nb::handle child = PyUnicode_InternFromString("_child"),
                          label = PyUnicode_InternFromString("split");
  Untraced untraced;
  untraced.begin();
  return self.attr(child)(members, label, nb::none(), request.number);
}

nb::object BoundCollective::objects_result() {
  const CollectiveCall& call = request.call;
  if (!request.receives()) return call.kind == kBroadcastObject ? nb::borrow(object_) : nb::none();
  if (call.out) return result_in(target_, call.out);
  const auto value = [&](std::size_t i) {
    const auto [described, data, size] = request.arrival(i);
    return raw ? bytes_in(memory(), data, size) : unpickle(memory(), data, size, request.planner());
  };
  if (call.kind == kBroadcastObject || call.kind == kScatterObject) return value(0);
  return list_of(request.arrival_count(), value);
}

}  // namespace coterie
