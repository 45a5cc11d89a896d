#pragma once

#include <variant>

#include "communicator/communicator.hpp"
#include "communicator/interface.h"

struct coterie_communicator {
  std::shared_ptr<coterie::Communicator> core;
  std::uint8_t origin = 0;  // of its arrays
};

struct coterie_request {
  explicit coterie_request(const coterie_communicator& group) : core(group.core) {}

  coterie::Task& task() {
    return std::visit([](coterie::Task& each) -> coterie::Task& { return each; }, request);
  }

  const std::shared_ptr<coterie::Communicator> core;
  std::variant<coterie::CollectiveRequest, coterie::MessageRequest> request;
  coterie::Dims out_counts;
  coterie::WaitWarning warning;

  // Several threads may wait. The first to find an error sets it, and then `status` publishes it.
  std::mutex mutex;
  std::atomic<coterie_status> status = COTERIE_PENDING;
  std::exception_ptr thrown;  // unless the error is the task's failure
  std::string error;
};

namespace coterie {

extern const coterie_interface kInterface;

}  // namespace coterie
