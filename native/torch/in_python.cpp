// Sparse tensors, and those on a GPU, go to coterie/torch/_backend/transfer.py.
#include <torch/csrc/autograd/python_variable.h>

#include "torch/transfer.hpp"

namespace coterie::backend {
namespace {

template <class Value>
Object list_of(const Value& values, auto convert) {
  Object list(PyList_New(0));
  for (const auto& each : values) {
    if (PyList_Append(list.get(), convert(each).get()) < 0) throw_python_error();
  }
  return list;
}

Object wrap_tensor(const at::Tensor& tensor) { return Object(THPVariable_Wrap(tensor)); }
Object wrap_count(std::int64_t count) { return Object(PyLong_FromLongLong(count)); }

Object wrap_step(const Step& step) {
  return Object(Py_BuildValue(
      "(ssiiOOOOOO)", step.kind, step.op, step.peer, step.tag, wrap_tensor(step.in).get(),
      wrap_tensor(step.out).get(), list_of(step.ins, wrap_tensor).get(),
      list_of(step.outs, wrap_tensor).get(), list_of(step.counts, wrap_count).get(),
      list_of(step.out_counts, wrap_count).get()));
}

class InPython final : public Transfer {
 public:
  explicit InPython(Object object) : object_(std::move(object)) {}

  void start(double timeout, bool blocks) override { ask("start", "(di)", timeout, int(blocks)); }
  bool is_done() override { return ask("is_done", "()"); }
  bool wait(double seconds) override {
    return ask("wait", "(d)", seconds < 0 ? HUGE_VAL : seconds);
  }
  void hurry() override {}  // Asking whether it is done does that.
  void limit(double seconds) override { ask("limit", "(d)", seconds); }
  bool withdraw() override { return ask("withdraw", "()"); }
  int finish() override { return ask("finish", "()"); }

 private:
  long ask(const char* method, const char* format, auto... values) {
    const Unobserved unobserved;
    const WithGil gil;
    const Object answer = object_.call(method, format, values...);
    return answer.get() == Py_None ? 0 : PyLong_AsLong(answer.get());
  }

  const Object object_;
};

}  // namespace

std::unique_ptr<Transfer> transfer_in_python(const Call& call) {
  const WithGil gil;
  return std::make_unique<InPython>(
      call.group.delegate.call("transfer", "(O)", list_of(call.steps, wrap_step).get()));
}

}  // namespace coterie::backend
