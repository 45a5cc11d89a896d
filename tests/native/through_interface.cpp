// An adapter in miniature, for tests/calls/test_c_interface.py. It knows only the C interface, and
// makes its calls from a thread that Python has never seen.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "communicator/interface.h"

#define CHECK(condition) \
  ((condition) ? void() : throw std::runtime_error(std::to_string(__LINE__) + ": " #condition))

namespace {

using Numbers = std::vector<int32_t>;

class Rank {
 public:
  Rank(const coterie_interface& api, coterie_communicator* group)
      : api_(api), group_(group), rank_(api.rank(group)), size_(api.size(group)) {}

  void check_all() {
    for (const int64_t length : {0, 1, 7, 1000, 300'000}) {
      reduce(length, false), reduce(length, true);
      pass_on(length);
    }
    gather_uneven();
    reduce_a_column();
    refuse_and_cancel();
  }

  void differ() {
    Numbers x(1 + rank_);
    const int64_t length = x.size();
    coterie_call call = named("all_reduce");
    call.in = call.out = array(x.data(), &length);
    coterie_request* const request = api_.run(group_, &call, nullptr, nullptr);
    CHECK(api_.test(request) == COTERIE_MISMATCH);
    CHECK(std::strstr(api_.error(request), "rank 1: all_reduce(int32[2], op=sum)"));
    api_.free_request(request);
  }

 private:
  coterie_call named(const char* kind) const {
    coterie_call call{};
    call.kind = api_.kind_named(kind), call.op = api_.op_named("sum"), call.timeout = -1;
    return call;
  }
  coterie_array array(int32_t* data, const int64_t* length, const int64_t* stride = nullptr) const {
    return {data, api_.dtype_named("int32", 4), 1, length, stride};
  }
  coterie_status finish(coterie_request* request) const {
    const coterie_status status = api_.wait(request, -1, nullptr, nullptr);
    return api_.free_request(request), status;
  }
  coterie_status run(const coterie_call& call) const {
    return finish(api_.run(group_, &call, nullptr, nullptr));
  }

  void reduce(int64_t length, bool in_background) {
    Numbers x(length, rank_ + 1), total(length);
    coterie_call call = named("all_reduce");
    call.in = array(x.data(), &length), call.out = array(total.data(), &length);
    coterie_request* const request =
        in_background ? api_.start(group_, &call) : api_.run(group_, &call, nullptr, nullptr);
    while (api_.test(request) == COTERIE_PENDING) std::this_thread::yield();
    CHECK(finish(request) == COTERIE_OK);
    CHECK(total == Numbers(length, size_ * (size_ + 1) / 2));
  }

  void pass_on(int64_t length) {
    Numbers x(length, rank_);
    coterie_call send = named("send"), receive = named("recv");
    send.in = array(x.data(), &length), send.peer = (rank_ + 1) % size_, send.tag = length;
    receive.peer = -1, receive.any_tag = true;
    coterie_request* const receiving = api_.start(group_, &receive);
    CHECK(run(send) == COTERIE_OK && api_.wait(receiving, -1, nullptr, nullptr) == COTERIE_OK);
    coterie_arrival got;
    CHECK(api_.arrival(receiving, 0, &got) && got.tag == length &&
          got.source == (rank_ + size_ - 1) % size_);
    const auto* const first = static_cast<int32_t*>(got.data);
    CHECK(Numbers(first, first + got.size / 4) == Numbers(length, got.source));
    api_.free_request(receiving);
  }

  void gather_uneven() {
    Numbers x(rank_, rank_);
    const int64_t length = rank_;
    coterie_call call = named("all_gather");
    call.in = array(x.data(), &length);
    coterie_request* const request = api_.run(group_, &call, nullptr, nullptr);
    coterie_arrival block;
    for (int rank = 0; rank < size_; ++rank) {
      CHECK(api_.arrival(request, rank, &block));
      const auto* const first = static_cast<int32_t*>(block.data);
      CHECK(Numbers(first, first + block.size / 4) == Numbers(rank, rank));
    }
    CHECK(!api_.arrival(request, size_, &block));
    api_.free_request(request);
  }

  void reduce_a_column() {
    Numbers grid{1, 2, 3, 4};
    const int64_t length = 2, stride = 8;
    coterie_call call = named("all_reduce");
    call.in = call.out = array(&grid[1], &length, &stride);
    CHECK(run(call) == COTERIE_OK);
    CHECK(grid == (Numbers{1, 2 * size_, 3, 4 * size_}));
  }

  void refuse_and_cancel() {
    int32_t x = 0;
    const int64_t length = 1;
    coterie_call average = named("all_reduce"), receive = named("recv");
    average.op = api_.op_named("avg"), average.in = average.out = array(&x, &length);
    CHECK(run(average) == COTERIE_BAD_TYPE);
    receive.peer = rank_;
    coterie_request* const request = api_.start(group_, &receive);
    const coterie_interrupted at_once = [](void*, coterie_request*, double) { return 1; };
    CHECK(api_.wait(request, -1, at_once, nullptr) == COTERIE_PENDING);
    CHECK(api_.wait(request, 0.001, nullptr, nullptr) == COTERIE_PENDING);
    CHECK(api_.cancel(request) && finish(request) == COTERIE_CANCELLED);
    receive.timeout = 0;
    CHECK(run(receive) == COTERIE_DEADLINE);
    CHECK(run(named("barrier")) == COTERIE_OK);
  }

  const coterie_interface& api_;
  coterie_communicator* const group_;
  const int rank_, size_;
};

}  // namespace

// Returns the check that failed, or "".
extern "C" const char* drive(const coterie_interface* api, coterie_communicator* group,
                             int differs) {
  static thread_local std::string failure;
  std::string& result = failure = "";
  std::thread([&] {
    try {
      CHECK(api->version == COTERIE_INTERFACE_VERSION);
      Rank rank(*api, group);
      differs ? rank.differ() : rank.check_all();
    } catch (const std::exception& error) {
      result = error.what();
    }
  }).join();
  return result.c_str();
}
