// A call made with async_op=True. _native/__init__.pyi says what each of its methods does.
#pragma once

#include "python/group.hpp"

namespace coterie {

// It keeps the call's arrays alive, and must outlive the call.
class Pending {
 public:
  Pending(nb::object group, Request call, std::shared_ptr<Task> running)
      : owner(std::move(group)), request(std::move(call)), task(std::move(running)) {}
  Pending(Pending&&) = default;
  // If it doesn't, as when the interpreter is torn down, the arrays are leaked rather than freed.
  ~Pending();

  Group& group() const { return *nb::inst_ptr<Group>(owner); }
  nb::object result();
  bool withdraw();
  void claim();

  nb::object owner;
  Request request;
  std::shared_ptr<Task> task;
  nb::object recipe = request.first.recipe;  // the task's, after the request has been released

 private:
  void release();

  nb::object value_;
  int making_ = 0;  // calls of `result` under way: a signal's handler may make a second
  bool unclaimed_ = false;
};

void bind_pending(nb::module_& module);

}  // namespace coterie
