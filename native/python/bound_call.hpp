// A request of the core's, together with the Python objects that go into it and come out of it.
#pragma once

#include "python/arguments.hpp"
#include "python/group.hpp"
#include "python/operands.hpp"
#include "python/work.hpp"

namespace coterie {

struct Method;

class BoundCall : public Pending {
 public:
  // Reads the arguments and prepares the request. Returns false, and is then of no use, if one of
  // them needs Python and `operands` doesn't convert.
  virtual bool bind(Kind kind, const Arguments& arguments, const Planner& planner) = 0;
  virtual Task& task() = 0;
  // Makes the call, and returns its result.
  virtual nb::object run(Group& group, nb::handle self) = 0;
  // Makes it in the background. Once its Work exists, `begin` must follow.
  void adopt(nb::handle self) { group_ = nb::borrow(self), operands.hold(); }
  virtual void begin() = 0;

  bool is_done() override { return task().is_done() || group().core->is_inherited(); }
  bool is_cancelled() override { return task().is_done() && task().cancelled; }
  bool wait(Nanos patience) override { return group().await(group_, task(), patience); }
  void hurry() override { group().core->hurry(task()); }
  void advance() override { group().core->advance(task()); }
  bool warn(WaitWarning& warning, Nanos waited) override {
    return group().warn(group_, task(), warning, waited);
  }
  nb::object result() override;
  void claim() override { release(); }

  Operands operands;
  // What Python may add, before `bind`. _native/__init__.pyi says what they are.
  nb::object finish, descriptor, numbers;
  bool raw = false;

 protected:
  Group& group() const { return *nb::inst_ptr<Group>(group_); }
  // It can be asked for again if it throws.
  virtual nb::object make_result(nb::handle self) = 0;
  void release();
  void set_descriptor(Call& call) const;
  // Lets other threads run while large arrays are packed.
  template <class Prepare>
  COTERIE_HOT void prepare(std::size_t size, Prepare prepare) {
    Gil gil;
    if (operands.has_strides && size >= kLargeCall) [[unlikely]]
      operands.hold(), gil.drop();
    prepare();
  }

  nb::object group_;
  nb::object memory_;  // the owner of what arrived, once it has been made
  int making_ = 0;     // calls of `result` under way: a signal's handler may make a second
};

class BoundCollective final : public BoundCall {
 public:
  BoundCollective() {}
  COTERIE_HOT ~BoundCollective() override {}

  bool bind(Kind kind, const Arguments& arguments, const Planner& planner) override;
  Task& task() override { return request; }
  nb::object run(Group& group, nb::handle self) override;
  void begin() override;
  // As a round of `whole`.
  void begin_round(const Task& whole) { group().core->start_round(whole, request); }
  void abandon() { group().core->abandon(request, kInterrupted); }

  bool cancel() override { return false; }
  bool withdraw() override;
  void claim() override;
  bool sends() override { return false; }

  CollectiveRequest request;
  // Whose Python function makes the result, if Python's numbers turn out to need it.
  const Method* method = nullptr;

 private:
  // bound_collectives.cpp
  bool bind_reduction(const Arguments& arguments, const Planner& planner);
  bool bind_many(const Arguments& arguments, const Planner& planner);
  bool bind_rows(const Arguments& arguments, const Planner& planner);
  bool bind_spread(const Arguments& arguments, const Planner& planner);
  bool bind_list(const Arguments& arguments, const Planner& planner);
  bool bind_exchange(const Arguments& arguments, const Planner& planner);
  bool bind_split(const Arguments& arguments, const Planner& planner);
  void bind_objects(const Arguments& arguments, const Planner& planner);
  bool read_out(const Arguments& arguments);
  nb::object read_number(PyObject* value, int ranks, Array& array, Target& target);
  void set_exact(const Arguments& arguments, nb::handle share);

  // bound_results.cpp
  nb::object make_result(nb::handle self) override;
  [[gnu::noinline]] nb::object result_from_python(nb::handle self);
  nb::object plain_result();
  nb::object many_result();
  nb::object exchange_result();
  nb::object rows_result();
  nb::object list_result();
  nb::object objects_result();
  nb::object split_result(nb::handle self);
  nb::object arrival(std::size_t i);
  nb::handle memory();

  Target target_;
  SmallVector<Target, 2> targets_;
  PyObject* dtype_ = nullptr;           // NumPy's, for joined rows
  std::optional<std::uint8_t> origin_;  // what to make of arrays that arrive
  PyObject* object_ = nullptr;          // the root's in a broadcast, or a split's color and key
  bool unclaimed_ = false;
  std::unique_ptr<Arguments> with_numbers_;  // for `method`
};

class BoundMessage final : public BoundCall {
 public:
  BoundMessage() {}

  bool bind(Kind kind, const Arguments& arguments, const Planner& planner) override;
  Task& task() override { return request; }
  nb::object run(Group& group, nb::handle self) override;
  void begin() override;

  bool cancel() override { return group().core->cancel(request); }
  bool withdraw() override { return cancel() || group().core->withdraw(request, moved()); }
  bool sends() override { return request.action() == Action::kSend; }

  MessageRequest request;

 private:
  nb::object make_result(nb::handle self) override;
  nb::object value(nb::handle self);
  nb::object envelope() const;
  const std::byte* moved() const { return memory_ ? arrived_ : nullptr; }

  Target target_;
  std::byte* arrived_ = nullptr;  // in `memory_`
  bool with_source_ = false, with_tag_ = false, polls_ = false;
};

// A call that Python has prepared. It is made once.
struct Prepared {
  std::unique_ptr<BoundCall> call;

  std::unique_ptr<BoundCall> take();
};

// Gives a task the name, words and signature of Words in coterie/_calls/prepared.py.
void relabel(Task& task, nb::handle words);
Kind kind_named(nb::handle name);

}  // namespace coterie
