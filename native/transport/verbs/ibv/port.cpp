#include "transport/verbs/ibv/port.hpp"

#include <sys/mman.h>

namespace coterie::verbs {
namespace {

// ibv_is_fork_initialized's answer where the kernel gives a child its own copy of pinned pages.
constexpr int kForkUnneeded = 2;

bool fork_copies_pinned_pages() {
  return ibv().is_fork_initialized && ibv().is_fork_initialized() == kForkUnneeded;
}

// After ibv_fork_init, registering hides memory from children, which would crash on a shared array.
void show_to_children(std::span<const std::byte> memory) {
  const std::size_t before = reinterpret_cast<std::uintptr_t>(memory.data()) % os::page_size();
  madvise(const_cast<std::byte*>(memory.data()) - before, before + memory.size(), MADV_DOFORK);
}

Owned<ibv_context> open_context(const std::string& name) {
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv().get_device_list(&count),
                                                                  ibv().free_device_list);
  if (!list) fail("listing the devices", errno);
  for (ibv_device* const device : std::span(list.get(), count)) {
    if (device->name != name) continue;
    // Drivers keep their queues in private memory, which a fork would move from under the adapter.
    // This fails if another library has already made queues without it.
    if (!fork_copies_pinned_pages()) ibv().fork_init();
    return own(ibv().open_device(device), ibv().close_device, "opening the device");
  }
  throw Error("libibverbs doesn't list it, so its driver or /dev/infiniband is missing");
}

struct Registration final : Region {
  std::shared_ptr<Port> port;
  Owned<ibv_mr> region;
};

}  // namespace

std::shared_ptr<Device> open_device(const std::string& name, int port, int gid) {
  return std::make_shared<Port>(name, port, gid);
}

Port::Port(const std::string& name, int port, int gid)
    : number_(port),
      gid_index_(gid),
      context_(open_context(name)),
      commands_(context_->cmd_fd),
      events_(context_->async_fd),
      domain_(own(ibv().alloc_pd(context_.get()), ibv().dealloc_pd, "making a protection domain")) {
  os::make_nonblocking(events_.fd());
  if (const int error = ibv().query_device(context_.get(), &device_)) {
    fail("querying the device", error);
  }
  // The library's own entry point takes an older structure, which this one begins with.
  if (ibv().query_port(context_.get(), number_, reinterpret_cast<_compat_ibv_port_attr*>(&port_)) ||
      ibv().query_gid(context_.get(), number_, gid, &gid_)) {
    fail("querying the port", errno);
  }
  survives_fork_ = fork_copies_pinned_pages();
}

std::unique_ptr<Region> Port::enroll(std::span<const std::byte> memory, Access access) {
  int flags = access == Access::kSource ? 0 : IBV_ACCESS_LOCAL_WRITE;
  if (access == Access::kRemote) flags |= IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
  auto result = std::make_unique<Registration>();
  result->port = shared_from_this();
  const std::string what = "registering " + std::to_string(memory.size() >> 10) + " KiB";
  result->region =
      own(ibv().reg_mr(domain_.get(), const_cast<std::byte*>(memory.data()), memory.size(), flags),
          ibv().dereg_mr, what.c_str());
  if (!survives_fork_) show_to_children(memory);  // only shared memory is then registered
  result->local_key = result->region->lkey;
  result->remote_key = result->region->rkey;
  return result;
}

// Destroying a queue waits until its events are acknowledged, so its alarm is still there.
void Port::read_events() {
  for (ibv_async_event event; ibv().get_async_event(context_.get(), &event) == 0;) {
    switch (event.event_type) {
      case IBV_EVENT_CQ_ERR:
        static_cast<Alarm*>(event.element.cq->cq_context)->raise(event.event_type);
        break;
      case IBV_EVENT_QP_FATAL:
      case IBV_EVENT_QP_REQ_ERR:
      case IBV_EVENT_QP_ACCESS_ERR:
        static_cast<Alarm*>(event.element.qp->qp_context)->raise(event.event_type);
        break;
      case IBV_EVENT_DEVICE_FATAL:
        alarm_.raise(event.event_type);
        break;
      default:  // a port that goes down may come back before the retries run out
        break;
    }
    ibv().ack_async_event(&event);
  }
  if (errno == EAGAIN || errno == EINTR) return;
  // The device has been removed, and its descriptor would be readable for ever.
  alarm_.raise(IBV_EVENT_DEVICE_FATAL);
  os::silence(events_.fd());
}

}  // namespace coterie::verbs
