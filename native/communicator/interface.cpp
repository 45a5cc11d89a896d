#include "communicator/interface.hpp"

#include <variant>

struct coterie_request {
  coterie::Task& task() {
    return std::visit([](coterie::Task& each) -> coterie::Task& { return each; }, request);
  }

  std::shared_ptr<coterie::Communicator> core;
  std::variant<coterie::CollectiveRequest, coterie::MessageRequest> request;
  coterie_status status = COTERIE_PENDING;
  std::string error;
};

namespace coterie {
namespace {

class CallerInC final : public Caller {
 public:
  CallerInC(coterie_interrupted interrupted, void* context)
      : interrupted_(interrupted), context_(context) {}

  void step_aside() override {}
  bool check(Nanos) override { return !interrupted_ || !interrupted_(context_); }

 private:
  const coterie_interrupted interrupted_;
  void* const context_;
};

int index_of(std::span<const std::string_view> names, const char* name) {
  const auto found = std::ranges::find(names, name);
  return found == names.end() ? -1 : found - names.begin();
}

void read(const coterie_array& given, Array& array) {
  if (!given.dtype) return;
  require(0 <= given.ndim && given.ndim <= 64, "an array can have up to 64 axes");
  array.data = static_cast<std::byte*>(given.data);
  array.dtype = reinterpret_cast<const DType*>(given.dtype);
  array.shape.assign({given.shape, std::size_t(given.ndim)});
  require(std::ranges::all_of(array.shape, [](auto length) { return length >= 0; }),
          "a length is negative");
  if (given.strides) array.strides.assign({given.strides, std::size_t(given.ndim)});
  array.settle();
}

void read(const coterie_call& given, Call& call) {
  require(0 <= given.op && given.op < std::ssize(kOpNames), "there is no such op");
  call.kind = Kind(given.kind), call.op = ReduceOp(given.op), call.peer = given.peer;
  call.tag = given.tag, call.by = given.by, call.axis = given.axis,
  call.concat_axis = given.concat_axis;
  call.any_tag = given.any_tag, call.exclusive = given.exclusive, call.periodic = given.periodic;
  call.synchronous = given.synchronous, call.loose = given.loose;
  read(given.in, call.in), read(given.out, call.out);
}

void read_list(std::span<const coterie_array> given, std::vector<Array>& arrays) {
  for (const coterie_array& each : given) {
    require(each.dtype, "a list lacks one of its arrays");
    read(each, arrays.emplace_back());
  }
}

void prepare(const coterie_call& given, const Communicator& core, CollectiveRequest& request) {
  CollectiveCall& call = request.call;
  read(given, call);
  if (given.counts) call.counts.assign({given.counts, std::size_t(core.planner().size)});
  read_list({given.ins, given.in_count}, call.ins),
      read_list({given.outs, given.out_count}, call.outs);
  if (given.targets) call.targets.assign({given.targets, given.in_count});
  call.sources.assign({given.sources, given.source_count});
  request.prepare(core.planner());
}

void prepare(const coterie_call& given, const Communicator& core, MessageRequest& request) {
  read(given, request.call);
  request.prepare(core.planner().size);
}

void set_error(coterie_request& handle, const std::exception& error) {
  const auto* const bad = dynamic_cast<const BadArgument*>(&error);
  const bool is_closed = dynamic_cast<const Communicator::Closed*>(&error);
  handle.status = bad ? bad->sort == BadArgument::kType ? COTERIE_BAD_TYPE : COTERIE_BAD_VALUE
                  : is_closed ? COTERIE_CLOSED
                              : COTERIE_OTHER_ERROR;
  handle.error = error.what();
}

void set_failure(coterie_request& handle, const Failure& failure) {
  constexpr const char* kWords[] = {"a rank was lost", "the ranks' calls differ",
                                    "the time ran out", "the group was closed"};
  handle.status = coterie_status(COTERIE_PEER_LOST + int(failure.kind));
  handle.error = handle.task().text() + " failed, as " + kWords[int(failure.kind)];
  for (const Blame& blame : failure.blames) {
    handle.error += "\n  rank " + std::to_string(handle.core->membership().member_of(blame.rank));
    if (!blame.text.empty()) handle.error += ": " + blame.text;
  }
}

coterie_status conclude(coterie_request* handle) try {
  Task& task = handle->task();
  if (handle->status != COTERIE_PENDING || !task.is_done()) return handle->status;
  if (task.cancelled) return handle->status = COTERIE_CANCELLED;
  if (task.failure) return set_failure(*handle, *task.failure), handle->status;
  std::visit([](const auto& request) { request.check_fit(); }, handle->request);
  return handle->status = COTERIE_OK;
} catch (const std::exception& error) {
  return set_error(*handle, error), handle->status;
}

// `begin(core, request)` returns false if its caller broke off.
coterie_request* make(coterie_communicator* group, const coterie_call& call, auto begin) {
  auto* const handle = new (std::nothrow) coterie_request{group->core};
  if (!handle) return nullptr;
  Communicator& core = *handle->core;
  const bool is_known = 0 <= call.kind && call.kind <= int(Kind::kProbe);
  const bool is_collective = is_known && action_of(Kind(call.kind)) == Action::kCollective;
  if (!is_collective) handle->request.emplace<MessageRequest>();
  bool is_prepared = false;
  try {
    require(is_known, "there is no such call");
    std::visit(
        [&](auto& request) {
          prepare(call, core, request);
          request.timeout = !(call.timeout >= 0)
                                ? core.timeout
                                : Nanos(std::min(call.timeout * kSecond, double(kNever / 2)));
          if (call.timeout * kSecond >= double(kNever / 2)) request.timeout = kNever;
          is_prepared = true;
          if (!begin(core, request)) handle->status = COTERIE_CANCELLED;
        },
        handle->request);
  } catch (const std::exception& error) {
    set_error(*handle, error);
    if (is_collective && !is_prepared) {
      core.refuse(std::string(kind_names()[call.kind]) + "(...), refused: " + error.what());
    }
  }
  return conclude(handle), handle;
}

coterie_request* start(coterie_communicator* group, const coterie_call* call) {
  return make(group, *call, []<class Request>(Communicator& core, Request& request) {
    CallerInC caller(nullptr, nullptr);
    if constexpr (std::is_same_v<Request, MessageRequest>) {
      return core.start(request, caller);
    } else {
      return core.start(request), true;
    }
  });
}

int arrival(coterie_request* handle, std::size_t number, coterie_arrival* found) {
  if (conclude(handle) != COTERIE_OK) return false;
  if (const auto* message = std::get_if<MessageRequest>(&handle->request)) {
    *found = {message->received(), message->arrived_size, message->member, message->tag};
    return number == 0 && message->action() != Action::kSend;
  }
  const auto& collective = std::get<CollectiveRequest>(handle->request);
  if (!collective.has_arrivals() || number >= collective.arrival_count()) return false;
  const CollectiveRequest::Arrival block = collective.arrival(number);
  return *found = {block.data, block.size, -1, 0}, true;
}

void free_request(coterie_request* handle) {
  if (!handle) return;
  if (conclude(handle) == COTERIE_PENDING) {
    if (auto* message = std::get_if<MessageRequest>(&handle->request)) {
      handle->core->withdraw(*message, nullptr);
    } else {
      handle->core->abandon(std::get<CollectiveRequest>(handle->request), kInterrupted);
    }
    CallerInC caller(nullptr, nullptr);
    handle->core->wait(handle->task(), caller);  // for a group that is just closing
  }
  delete handle;
}

}  // namespace

const coterie_interface kInterface = {
    .version = COTERIE_INTERFACE_VERSION,
    .kind_named = [](const char* name) { return index_of(kind_names(), name); },
    .op_named = [](const char* name) { return index_of(kOpNames, name); },
    .dtype_named =
        [](const char* name, std::size_t itemsize) {
          return reinterpret_cast<const coterie_dtype*>(&DType::named(name, itemsize));
        },
    .copy =
        [](coterie_communicator* group) { return new (std::nothrow) coterie_communicator(*group); },
    .free_copy = [](coterie_communicator* group) { delete group; },
    .rank = [](coterie_communicator* group) { return group->core->planner().rank; },
    .size = [](coterie_communicator* group) { return group->core->planner().size; },
    .run =
        [](coterie_communicator* group, const coterie_call* call, coterie_interrupted interrupted,
           void* context) {
          CallerInC caller(interrupted, context);
          return make(group, *call,
                      [&](Communicator& core, auto& request) { return core.run(request, caller); });
        },
    .start = start,
    .wait =
        [](coterie_request* handle, coterie_interrupted interrupted, void* context) {
          CallerInC caller(interrupted, context);
          if (handle->status == COTERIE_PENDING) handle->core->wait(handle->task(), caller);
          return conclude(handle);
        },
    .test =
        [](coterie_request* handle) {
          if (conclude(handle) == COTERIE_PENDING) handle->core->hurry(handle->task());
          return handle->status;
        },
    .cancel = [](coterie_request* handle) -> int {
      auto* const message = std::get_if<MessageRequest>(&handle->request);
      return message && handle->status == COTERIE_PENDING && handle->core->cancel(*message);
    },
    .arrival = arrival,
    .error = [](coterie_request* handle) { return handle->error.c_str(); },
    .free_request = free_request,
};

}  // namespace coterie
