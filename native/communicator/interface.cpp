#include "communicator/interface.hpp"

#include <cmath>

#include "os/holds.hpp"
#include "transport/hmac.hpp"

struct coterie_hold : coterie::os::Hold {};

namespace coterie {
namespace {

static_assert(sizeof(tls::Signature) == COTERIE_SIGNATURE_SIZE);

struct CallerInC final : Caller {
  CallerInC() = default;
  CallerInC(coterie_request* handle, coterie_interrupted ask, void* its_context)
      : request(handle), interrupted(ask), context(its_context) {}

  void step_aside() override {}
  bool check(Nanos waited) override {
    broke_off = interrupted && interrupted(context, request, waited * 1e-9);
    return !broke_off && waited < patience;
  }

  coterie_request* request = nullptr;
  coterie_interrupted interrupted = nullptr;
  void* context = nullptr;
  Nanos patience = kNever;
  bool broke_off = false;
};

Nanos nanos(double seconds) {
  return seconds * kSecond < double(kNever) ? std::llround(seconds * kSecond) : kNever;
}

int index_of(std::span<const std::string_view> names, const char* name) {
  const auto found = std::ranges::find(names, name);
  return found == names.end() ? -1 : found - names.begin();
}

void read(const coterie_array& given, std::uint8_t origin, Array& array) {
  if (!given.dtype) return;
  require(0 <= given.ndim && given.ndim <= 64, "an array can have up to 64 axes");
  array.data = static_cast<std::byte*>(given.data);
  array.dtype = reinterpret_cast<const DType*>(given.dtype);
  array.shape.assign({given.shape, std::size_t(given.ndim)});
  require(std::ranges::all_of(array.shape, [](auto length) { return length >= 0; }),
          "a length is negative");
  if (given.strides) array.strides.assign({given.strides, std::size_t(given.ndim)});
  array.origin = origin;
  array.settle();
}

void read(const coterie_call& given, std::uint8_t origin, Call& call) {
  require(0 <= given.op && given.op < std::ssize(kOpNames), "there is no such op");
  call.kind = Kind(given.kind), call.op = ReduceOp(given.op), call.peer = given.peer;
  call.tag = given.tag, call.by = given.by, call.axis = given.axis,
  call.concat_axis = given.concat_axis;
  call.any_tag = given.any_tag, call.exclusive = given.exclusive, call.periodic = given.periodic;
  call.synchronous = given.synchronous, call.loose = given.loose;
  read(given.in, origin, call.in), read(given.out, origin, call.out);
}

void read_list(std::span<const coterie_array> given, std::uint8_t origin,
               std::vector<Array>& arrays) {
  arrays.reserve(given.size());
  for (const coterie_array& each : given) {
    require(each.dtype, "a list lacks one of its arrays");
    read(each, origin, arrays.emplace_back());
  }
}

void prepare(const coterie_call& given, std::uint8_t origin, coterie_request& handle,
             CollectiveRequest& request) {
  CollectiveCall& call = request.call;
  const std::size_t ranks = handle.core->planner().size;
  read(given, origin, call);
  if (given.counts) call.counts.assign({given.counts, ranks});
  if (given.out_counts) handle.out_counts.assign({given.out_counts, ranks});
  call.out_counts = handle.out_counts, call.remark = given.remark;
  read_list({given.ins, given.in_count}, origin, call.ins);
  read_list({given.outs, given.out_count}, origin, call.outs);
  if (given.targets) call.targets.assign({given.targets, given.in_count});
  call.sources.assign({given.sources, given.source_count});
  request.prepare(handle.core->planner());
}

void prepare(const coterie_call& given, std::uint8_t origin, coterie_request& handle,
             MessageRequest& request) {
  read(given, origin, request.call);
  request.prepare(handle.core->planner().size);
}

coterie_status set_error(coterie_request& handle, coterie_status status, std::string words,
                         std::exception_ptr thrown) {
  std::lock_guard lock(handle.mutex);
  if (handle.status != COTERIE_PENDING) return handle.status;
  handle.error = std::move(words), handle.thrown = std::move(thrown);
  return handle.status = status;
}

// For a catch block.
coterie_status set_error(coterie_request& handle, const std::exception& error) {
  const auto* const bad = dynamic_cast<const BadArgument*>(&error);
  const bool is_closed = dynamic_cast<const Communicator::Closed*>(&error);
  const coterie_status status =
      bad         ? bad->sort == BadArgument::kType ? COTERIE_BAD_TYPE : COTERIE_BAD_VALUE
      : is_closed ? COTERIE_CLOSED
                  : COTERIE_OTHER_ERROR;
  return set_error(handle, status, error.what(), std::current_exception());
}

coterie_status set_failure(coterie_request& handle, const Failure& failure) {
  constexpr const char* kWords[] = {"a rank was lost", "the ranks' calls differ",
                                    "the time ran out", "the group was closed"};
  std::string words = handle.task().text() + " failed, as " + kWords[int(failure.kind)];
  for (const Blame& blame : failure.blames) {
    words += "\n  rank " + std::to_string(handle.core->membership().member_of(blame.rank));
    if (!blame.text.empty()) words += ": " + blame.text;
  }
  return set_error(handle, coterie_status(COTERIE_PEER_LOST + int(failure.kind)), words, nullptr);
}

coterie_status conclude(coterie_request* handle) try {
  Task& task = handle->task();
  if (handle->status != COTERIE_PENDING) return handle->status;
  if (!task.is_done()) {
    if (handle->core->is_inherited()) throw Communicator::Closed();
    return COTERIE_PENDING;
  }
  if (task.cancelled) return handle->status = COTERIE_CANCELLED;
  if (task.failure) return set_failure(*handle, *task.failure);
  std::visit([](const auto& request) { request.check_fit(); }, handle->request);
  handle->status.store(COTERIE_OK, std::memory_order_release);
  return COTERIE_OK;
} catch (const std::exception& error) {
  return set_error(*handle, error);
}

// `begin(handle, request)` returns false if its caller broke off.
coterie_request* make(coterie_communicator* group, const coterie_call& call, auto begin) {
  auto* const handle = new (std::nothrow) coterie_request(*group);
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
          prepare(call, group->origin, *handle, request);
          request.timeout = call.timeout >= 0 ? nanos(call.timeout) : core.timeout;
          is_prepared = true;
          if (!begin(handle, request)) handle->status = COTERIE_CANCELLED;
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

coterie_request* run(coterie_communicator* group, const coterie_call* call,
                     coterie_interrupted interrupted, void* context) {
  return make(group, *call, [&](coterie_request* handle, auto& request) {
    CallerInC caller(handle, interrupted, context);
    return handle->core->run(request, caller);
  });
}

coterie_request* start(coterie_communicator* group, const coterie_call* call) {
  return make(group, *call, []<class Request>(coterie_request* handle, Request& request) {
    if constexpr (std::is_same_v<Request, MessageRequest>) {
      CallerInC caller;
      return handle->core->start(request, caller);
    } else {
      return handle->core->start(request), true;
    }
  });
}

coterie_status await(coterie_request* handle, double seconds, coterie_interrupted interrupted,
                     void* context) try {
  if (conclude(handle) != COTERIE_PENDING) return handle->status;
  CallerInC caller(handle, interrupted, context);
  if (!(seconds >= 0)) return handle->core->wait(handle->task(), caller), conclude(handle);
  // The core's wait is the quicker to see the call finish, but only stops at a tick.
  const Nanos deadline = os::now() + nanos(seconds);
  caller.patience = nanos(seconds) - kTick;
  if (caller.patience > kTick) handle->core->wait(handle->task(), caller);
  handle->core->hurry(handle->task());
  for (;;) {
    const std::uint32_t seen = Completions::count();
    if (conclude(handle) != COTERIE_PENDING || caller.broke_off || os::now() >= deadline) break;
    Completions::sleep(seen, deadline);
  }
  return handle->status;
} catch (const std::exception&) {
  return conclude(handle);  // It has no memory for now. The request goes on.
}

int withdraw(coterie_request* handle) {
  Communicator& core = *handle->core;
  if (conclude(handle) == COTERIE_CANCELLED || handle->thrown) return false;
  if (auto* message = std::get_if<MessageRequest>(&handle->request)) {
    if (!core.withdraw(*message, nullptr)) return false;
    return handle->status = COTERIE_CANCELLED, true;
  }
  auto& collective = std::get<CollectiveRequest>(handle->request);
  collective.is_done() ? core.break_off(collective.number, collective.text(), kInterrupted)
                       : core.abandon(collective, kInterrupted);
  return false;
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
  if (handle && conclude(handle) == COTERIE_PENDING) {
    withdraw(handle);
    CallerInC caller;
    handle->core->wait(handle->task(), caller);  // for a group that is just closing
  }
  delete handle;
}

// Not the key of Coterie's own objects, so that one can't be passed off as the other.
std::string key_of(const coterie_communicator* group) {
  return group->core->planner().signing_key + "arrays";
}

int sign(coterie_communicator* group, void* data, std::size_t size) try {
  auto* const bytes = static_cast<std::byte*>(data);
  const tls::Signature signature = tls::sign(key_of(group), {bytes, size});
  return std::memcpy(bytes + size, signature.data(), signature.size()), true;
} catch (const std::exception&) {
  return false;
}

int verify(coterie_communicator* group, const void* data, std::size_t size) try {
  const auto* const bytes = static_cast<const std::byte*>(data);
  return tls::verify(key_of(group), {bytes, size}, bytes + size);
} catch (const std::exception&) {
  return false;
}

coterie_hold* hold(void* owner, void* context, coterie_deleter deleter,
                   coterie_swap_deleter swap) try {
  auto made = std::make_unique<coterie_hold>();
  made->take(owner, context, deleter, swap);
  return made.release();
} catch (const std::exception&) {
  return nullptr;
}

void* allocate_shared(std::size_t size) try {
  return Arena::get().allocate(size);
} catch (const std::exception&) {
  return nullptr;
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
    .is_inherited = [](coterie_communicator* group) -> int { return group->core->is_inherited(); },
    .refuse = [](coterie_communicator* group, const char* words) { group->core->refuse(words); },
    .run = run,
    .start = start,
    .wait = await,
    .test = conclude,
    .hurry =
        [](coterie_request* handle) {
          if (conclude(handle) == COTERIE_PENDING) handle->core->hurry(handle->task());
        },
    .limit =
        [](coterie_request* handle, double seconds) {
          auto* const message = std::get_if<MessageRequest>(&handle->request);
          if (message && conclude(handle) == COTERIE_PENDING) {
            handle->core->limit(*message, nanos(seconds));
          }
        },
    .withdraw = withdraw,
    .cancel = [](coterie_request* handle) -> int {
      auto* const message = std::get_if<MessageRequest>(&handle->request);
      return message && handle->status == COTERIE_PENDING && handle->core->cancel(*message);
    },
    .arrival = arrival,
    .error = [](coterie_request* handle) { return handle->error.c_str(); },
    .free_request = free_request,
    .needs_signatures = [](coterie_communicator* group) -> int {
      return !group->core->planner().signing_key.empty();
    },
    .sign = sign,
    .verify = verify,
    .hold = hold,
    .release = [](coterie_hold* held) { held->release(), delete held; },
    .allocate_shared = allocate_shared,
    .free_shared = [](void* data) { Arena::get().free(static_cast<std::byte*>(data)); },
};

}  // namespace coterie
