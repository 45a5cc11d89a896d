// Memory of the transport's own, registered for as long as it exists.
#pragma once

#include "transport/verbs/device.hpp"

namespace coterie::verbs {

// It is a shared mapping, which a fork leaves in place on any kernel.
class Buffer {
 public:
  Buffer(Device& device, std::size_t size, Access access)
      : mapping_(*os::make_segment(size, false)),
        region_(device.enroll({mapping_.data(), size}, access)) {}

  std::byte* data() const { return mapping_.data(); }
  const Region& region() const { return *region_; }

 private:
  os::Mapping mapping_;
  std::unique_ptr<Region> region_;
};

}  // namespace coterie::verbs
