// Built in place of ibv/ where libibverbs' headers are missing.
#include "transport/verbs/device.hpp"

namespace coterie::verbs {

bool is_built() { return false; }

std::shared_ptr<Device> open_device(const std::string&, int, int) {
  throw Error("this build of Coterie has no RDMA transport");
}

}  // namespace coterie::verbs
