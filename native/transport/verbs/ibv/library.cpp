#include "transport/verbs/ibv/library.hpp"

#include <dlfcn.h>

#include <system_error>

namespace coterie::verbs {
namespace {

Library load() {
  void* const handle = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!handle) {
    throw Error(std::string("libibverbs can't be loaded (") + dlerror() + "); install rdma-core");
  }
  const auto find = [&]<class F>(F& function, const char* name) {
    return function = reinterpret_cast<F>(dlsym(handle, name));
  };
  Library library;
#define COTERIE_FIND(name) \
  if (!find(library.name, "ibv_" #name)) throw Error("libibverbs has no ibv_" #name);
  COTERIE_IBV_FUNCTIONS(COTERIE_FIND)
#undef COTERIE_FIND
  find(library.is_fork_initialized, "ibv_is_fork_initialized");
  return library;
}

}  // namespace

bool is_built() { return true; }

const Library& ibv() {
  static const Library library = load();
  return library;
}

void fail(const std::string& what, int error) {
  std::string text = what + " failed: " + std::generic_category().message(error);
  const std::optional<std::size_t> limit = os::locked_memory_limit();
  if (limit && (error == ENOMEM || error == EPERM)) {
    text += "; the locked-memory limit is " + std::to_string(*limit >> 10) +
            " KiB, so raise it (ulimit -l unlimited)";
  }
  throw Error(text);
}

}  // namespace coterie::verbs
