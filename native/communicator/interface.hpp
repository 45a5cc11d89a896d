#pragma once

#include "communicator/communicator.hpp"
#include "communicator/interface.h"

struct coterie_communicator {
  std::shared_ptr<coterie::Communicator> core;
};

namespace coterie {

extern const coterie_interface kInterface;

}  // namespace coterie
