// The windows of coterie._native.rma.
#include <nanobind/stl/map.h>

#include "python/bound_call.hpp"
#include "python/rma.hpp"

namespace coterie::rma {
namespace {

// A batch as Python builds it. Submissions share it until it is added to.
struct BatchBuilder {
  Batch& edit() {
    if (batch.use_count() > 1) batch = std::make_shared<Batch>(*batch);
    return *batch;
  }
  std::uint32_t add_array(nb::handle array, Verb verb) {
    const bool written = verb == Verb::kRead || is_atomic(verb);
    const std::span<std::byte> bytes = bytes_of(array, written);
    auto& arrays = edit().arrays;
    arrays.push_back({bytes, written});
    const nb::object hold = hold_memory(array);
    kept.append(array), kept.append(hold);
    if (Py_TYPE(hold.ptr()) == TensorHold::type) tensors.push_back(&TensorHold::of(hold));
    return arrays.size() - 1;
  }
  void add(int verb, nb::handle array, std::int64_t offset, int op) {
    const Verb what = static_cast<Verb>(verb);
    const std::uint32_t index = add_array(array, what);
    const std::int64_t length = is_atomic(what) ? 1 : PyArray_SIZE(as_array(array));
    edit().descriptors.push_back({what, static_cast<Op>(op), false, index, 0, offset, length});
  }
  void add_blocks(int verb, nb::handle array, nb::handle local, nb::handle remote,
                  nb::handle lengths) {
    const auto numbers = [&](nb::handle column) {
      const std::span<std::byte> bytes = bytes_of(column);
      if (bytes.size() != bytes_of(local).size()) throw std::logic_error("the columns differ");
      return std::span(reinterpret_cast<const std::int64_t*>(bytes.data()), bytes.size() / 8);
    };
    const auto here = numbers(local), there = numbers(remote), sizes = numbers(lengths);
    const Verb what = static_cast<Verb>(verb);
    const std::uint32_t index = add_array(array, what);
    auto& descriptors = edit().descriptors;
    if (descriptors.empty()) descriptors.reserve(here.size());
    for (std::size_t i = 0; i < here.size(); ++i) {
      descriptors.push_back({what, {}, false, index, here[i], there[i], sizes[i]});
    }
  }

  std::shared_ptr<Batch> batch = std::make_shared<Batch>();
  nb::list kept;
  std::vector<const TensorHold*> tensors;  // those in `kept`
  std::uint64_t submissions = 0;
};

nb::object submit(WindowHandle& self, Self group, BatchBuilder& builder, int member,
                  nb::handle kind, std::string text, nb::handle timeout, bool async) {
  group.p->check_open(group.h);
  const Window& window = *self.object;
  if (std::ranges::any_of(builder.tensors, &TensorHold::has_moved)) {
    throw nb::value_error(
        "a tensor has been given other memory since it was added to this batch, by `.data =`, "
        "set_, resize_ or share_memory_; make a new batch");
  }
  const Nanos limit = timeout_of(group, timeout);
  const auto transfer = std::make_shared<Transfer>(window.membership, std::move(text), member);
  if (!kind.is_none()) transfer->summary.kind = kind_named(kind);
  transfer->input_size = builder.batch->validate(
      window.memory, member, window.routes.at(member)->length, member == window.membership->member);
  transfer->batch = builder.batch;
  ++builder.submissions;
  OperationHandle handle = start(self, group, transfer, limit, async, builder.kept);
  if (!async) return complete(handle, group), nb::none();
  group.p->core->hurry(*transfer);
  return nb::cast(std::move(handle));
}

void wait_notify(WindowHandle& self, OperationHandle& handle, Self group, int member,
                 std::int64_t tag, std::string text, nb::handle timeout, bool async) {
  RmaEngine& rma_engine = rma_engine_of(group);
  const auto wait =
      make_call<TargetWait>(group, rma_engine.target, std::move(text), member, timeout, async);
  wait->window = self.object;
  wait->rank = wait->membership->ranks.at(member), wait->summary.number = tag;
  handle.object = wait;
  rma_engine.target->submit(wait);
  if (async) group.p->core->hurry(*wait);
}

WindowHandle make_window(Self group, std::uint64_t id, nb::handle array,
                         const std::string& dtype_name, std::size_t depth) {
  rma_engine_of(group);
  if (!PyArray_Check(array.ptr())) throw std::logic_error("not an array");
  PyArrayObject* const view = as_array(array);
  std::vector<Memory::Axis> axes;
  for (int axis = 0; axis < PyArray_NDIM(view); ++axis) {
    axes.push_back({static_cast<std::size_t>(PyArray_DIM(view, axis)), PyArray_STRIDE(view, axis)});
  }
  const DType& dtype = DType::named(dtype_name, PyArray_ITEMSIZE(view));
  const Memory memory(data_of(array), dtype.itemsize, axes,
                      dtype.is_numeric() ? std::optional(dtype.type()) : std::nullopt,
                      PyArray_ISWRITEABLE(view));
  return {{group, std::make_shared<Window>(id, group.p->shared_membership(), memory, depth),
           keep_alive(array)},
          &dtype};
}

using PythonKeys = std::map<std::string, nb::bytes>;

std::vector<PythonKeys> open_window(WindowHandle& self, Self group) {
  std::vector<PythonKeys> all;
  for (const RmaEngine::Keys& keys : rma_engine_of(group).open(self.object)) {
    PythonKeys& own = all.emplace_back();
    for (const auto& [name, key] : keys) own.emplace(name, nb::bytes(key.data(), key.size()));
  }
  return all;
}

std::vector<std::string> connect_window(WindowHandle& self, Self group,
                                        std::vector<std::int64_t> lengths,
                                        std::vector<bool> writable, std::vector<PythonKeys> all) {
  std::vector<RmaEngine::Keys> keys;
  for (const PythonKeys& each : all) {
    RmaEngine::Keys& own = keys.emplace_back();
    for (const auto& [name, key] : each) own[name] = {key.c_str(), key.size()};
  }
  self.writable = std::move(writable);
  RmaEngine& rma_engine = rma_engine_of(group);
  Gil gil;
  gil.drop();
  return rma_engine.connect(*self.object, lengths, keys);
}

bool close_window(WindowHandle& self, bool graceful) {
  if (self.is_inherited()) return true;
  RmaEngine& rma_engine = self.world->rma_engine();
  Window& window = *self.object;
  {
    Gil gil;
    gil.drop();
    self.world->linger(*rma_engine.origin, graceful ? kGrace : 0, [&] {
      return rma_engine.origin->is_transferring(*window.membership, &window);
    });
    rma_engine.close(window);
  }
  self.kept = nb::none();
  return std::exchange(window.is_sealed, true);
}

bool has_users(WindowHandle& self) {
  if (self.is_inherited()) return false;
  const bool found = self.world->rma_engine().target->has_users(*self.object);
  hand_over(*self.world);
  return found;
}

}  // namespace

OperationHandle start(WindowHandle& window, Self group, const std::shared_ptr<Transfer>& transfer,
                      Nanos timeout, bool async, nb::object kept) {
  const std::shared_ptr<Origin>& origin = rma_engine_of(group).origin;
  transfer->is_large = transfer->input_size >= kLargeCall;
  register_call(*transfer, origin, timeout, async);
  OperationHandle handle(group, transfer, std::move(kept));
  Gil gil;
  if (transfer->is_large) gil.drop();
  origin->submit(window.object, transfer->summary.peer, transfer);
  gil.take();
  return handle;
}

void give_up(WindowHandle& window, int member, const std::string& text) {
  if (window.is_inherited()) return;
  window.world->rma_engine().origin->give_up(*window.object, member, text, "it was interrupted");
  hand_over(*window.world);
}

void bind_windows(nb::module_& module) {
  nb::class_<BatchBuilder>(module, "BatchBuilder")
      .def(nb::init<>())
      .def_ro("submissions", &BatchBuilder::submissions)
      .def("add", &BatchBuilder::add)
      .def("add_blocks", &BatchBuilder::add_blocks)
      .def("fence",
           [](BatchBuilder& self) { self.edit().descriptors.push_back({.is_fence = true}); })
      .def("notify", [](BatchBuilder& self, std::int64_t tag) {
        self.edit().descriptors.push_back({.verb = Verb::kNotify, .remote = tag});
      });
  module.def("make_window", make_window);
  nb::class_<WindowHandle>(module, "Window")
      .def("open", open_window)
      .def("connect", connect_window)
      .def("refusals", [](WindowHandle& self,
                          Self group) { return rma_engine_of(group).refusals(*self.object); })
      .def("disconnect", [](WindowHandle& self, Self group,
                            int member) { rma_engine_of(group).disconnect(*self.object, member); })
      .def("close", close_window)
      .def("submit", submit, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg().none(), nb::arg())
      .def("wait_notify", wait_notify, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg())
      .def("give_up", give_up)
      .def("drop",
           [](WindowHandle& self) {
             if (!self.is_inherited()) self.world->rma_engine().origin->drop(*self.object);
             return !self.is_inherited();
           })
      .def("has_users", has_users)
      .def("stats",
           [](WindowHandle& self) {
             std::unique_lock<std::mutex> lock;
             if (!self.is_inherited()) lock = self.world->rma_engine().origin->acquire();
             const Policy& policy = self.object->policy;
             return std::tuple(policy.posted, policy.signalled, policy.peak_outstanding);
           })
      .def("tune", [](WindowHandle& self, std::uint32_t largest, bool reckless) {
        const auto lock = self.world->rma_engine().origin->acquire();
        self.object->policy.largest = std::max(largest, 1u);
        self.object->policy.reckless = reckless;
      });
}

}  // namespace coterie::rma
