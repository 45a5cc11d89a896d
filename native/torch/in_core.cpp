// Dense tensors on the CPU go straight to the core.
#include <forward_list>

#include "torch/buffer.hpp"
#include "torch/transfer.hpp"

namespace coterie::backend {
namespace {

class InCore final : public Transfer {
 public:
  explicit InCore(const Call& call) : group_(call.group) {
    parts_.resize(call.steps.size());
    for (std::size_t i = 0; i < parts_.size(); ++i) describe(call.steps[i], parts_[i]);
  }
  // A request that is under way ends before its memory goes.
  ~InCore() override {
    for (const Part& part : parts_) core->free_request(part.request);
  }

  void start(double timeout, bool blocks) override {
    for (Part& part : parts_) {
      core->free_request(std::exchange(part.request, nullptr));
      part.call.timeout = timeout;
      part.request =
          blocks ? core->run(group_.communicator, &part.call, python->check, group_.object())
                 : core->start(group_.communicator, &part.call);
      if (!part.request) throw std::bad_alloc();
      if (blocks && core->test(part.request) == COTERIE_CANCELLED) throw_python_error();
    }
  }

  bool is_done() override {
    return std::all_of(parts_.begin(), parts_.end(), [](const Part& part) {
      return core->test(part.request) != COTERIE_PENDING;
    });
  }

  bool wait(double seconds) override {
    struct Waiter {
      PyObject* group;
      bool broke_off = false;
    } waiter{group_.object()};
    const auto check = [](void* context, coterie_request* request, double waited) -> int {
      auto& self = *static_cast<Waiter*>(context);
      return self.broke_off = python->check(self.group, request, waited);
    };
    // They finish in order, so only the first wait is a long one.
    for (auto part = parts_.rbegin(); part != parts_.rend(); ++part) {
      const coterie_status status = core->wait(part->request, seconds, check, &waiter);
      if (waiter.broke_off) throw_python_error();
      if (status == COTERIE_PENDING) return false;
    }
    return true;
  }

  void hurry() override {
    if (!parts_.empty()) core->hurry(parts_.back().request);
  }
  void limit(double seconds) override { core->limit(parts_[0].request, seconds); }
  bool withdraw() override { return !parts_.empty() && core->withdraw(parts_[0].request); }

  int finish() override {
    const std::forward_list<Buffer> buffers = std::move(buffers_);
    coterie_arrival message{.source = -1};
    for (const Part& part : parts_) {
      if (core->test(part.request) != COTERIE_OK) group_.throw_error_of(part.request);
      core->arrival(part.request, 0, &message);
    }
    for (const Buffer& buffer : buffers) buffer.follow();
    return message.source;
  }

 private:
  struct Part {
    coterie_call call{};
    std::vector<coterie_array> ins, outs;
    std::vector<std::int64_t> counts, out_counts;
    coterie_request* request = nullptr;
  };

  coterie_array hold(const at::Tensor& tensor, bool is_written) {
    return tensor.defined() ? buffers_.emplace_front(tensor, is_written).array() : coterie_array{};
  }

  void describe(const Step& step, Part& part) {
    coterie_call& call = part.call;
    call.kind = core->kind_named(step.kind), call.op = core->op_named(step.op);
    call.peer = step.peer, call.tag = step.tag;
    call.out = hold(step.out, true);
    call.in = step.in.is_same(step.out) ? call.out : hold(step.in, false);
    for (const at::Tensor& each : step.ins) part.ins.push_back(hold(each, false));
    for (const at::Tensor& each : step.outs) part.outs.push_back(hold(each, true));
    call.ins = part.ins.data(), call.in_count = part.ins.size();
    call.outs = part.outs.data(), call.out_count = part.outs.size();
    if (!step.counts.empty()) call.counts = (part.counts = step.counts).data();
    if (!step.out_counts.empty()) call.out_counts = (part.out_counts = step.out_counts).data();
  }

  const Group& group_;
  std::forward_list<Buffer> buffers_;
  c10::SmallVector<Part, 1> parts_;
};

}  // namespace

std::unique_ptr<Transfer> transfer_in_core(const Call& call) {
  return std::make_unique<InCore>(call);
}

}  // namespace coterie::backend
