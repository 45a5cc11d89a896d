// libibverbs, loaded when it is first needed. Posting and polling are inline in its header, and
// call the adapter's driver without passing through here.
#pragma once

#include <infiniband/verbs.h>

#include "transport/verbs/device.hpp"

namespace coterie::verbs {

// clang-format off
#define COTERIE_IBV_FUNCTIONS(EACH) \
  EACH(get_device_list) EACH(free_device_list) EACH(open_device) EACH(close_device) \
  EACH(query_device) EACH(query_port) EACH(query_gid) EACH(alloc_pd) EACH(dealloc_pd) \
  EACH(reg_mr) EACH(dereg_mr) EACH(create_comp_channel) EACH(destroy_comp_channel) \
  EACH(create_cq) EACH(destroy_cq) EACH(get_cq_event) EACH(ack_cq_events) \
  EACH(create_qp) EACH(modify_qp) EACH(destroy_qp) EACH(get_async_event) EACH(ack_async_event) \
  EACH(wc_status_str) EACH(event_type_str) EACH(fork_init)
// clang-format on

struct Library {
#define COTERIE_DECLARE(name) decltype(&ibv_##name) name;
  COTERIE_IBV_FUNCTIONS(COTERIE_DECLARE)
#undef COTERIE_DECLARE
  int (*is_fork_initialized)();  // null before rdma-core 35
};

// Throws Error if it can't be loaded.
const Library& ibv();

// Throws Error for an errno, with the limit on locked memory if that may be the cause.
[[noreturn]] void fail(const std::string& what, int error);

// Destroys a verbs object, but not from a forked child: it is the parent's.
template <class T>
struct Destroy {
  int (*destroy)(T*) = nullptr;
  unsigned born = os::fork_count;
  void operator()(T* object) const {
    if (born == os::fork_count) destroy(object);
  }
};
template <class T>
using Owned = std::unique_ptr<T, Destroy<T>>;

template <class T>
Owned<T> own(T* object, int (*destroy)(T*), const char* what) {
  if (!object) fail(what, errno);
  return Owned<T>(object, {destroy});
}

}  // namespace coterie::verbs
