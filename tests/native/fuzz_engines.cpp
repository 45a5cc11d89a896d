// Targets for what the engines make of messages. The input takes turns as the peer and the user.
#include "fuzz.hpp"

namespace coterie::testing {
namespace {

// The user's arrays, each on the heap by itself, so that the sanitizer sees a step past its end.
class Arrays {
 public:
  std::span<std::byte> make(std::size_t size) {
    return {arrays_.emplace_back(std::make_unique<std::byte[]>(size)).get(), size};
  }

 private:
  std::vector<std::unique_ptr<std::byte[]>> arrays_;
};

// A message with any header. Its payload is numbers and then filling.
std::string some_message(Input& input) {
  std::string payload;
  for (int count = input.ConsumeIntegralInRange(0, 7); count > 0; --count) {
    std::uint64_t word = number(input);
    if (input.ConsumeBool()) word |= number(input) << 32 | number(input) << 40;
    append(payload, word);
  }
  payload.append(number(input) % 10'000, 'x');
  Header header{static_cast<std::uint32_t>(number(input)), 0, number(input), number(input)};
  header.flags = number(input) | (input.ConsumeBool() ? std::uint32_t{rma::kWantsReply} : 0);
  header.size = payload.size();
  std::string bytes;
  append(bytes, header);
  return bytes + payload;
}

// `act(what)` is the user's turn. Messages may arrive in pieces, with such turns in between.
void play(Input& input, Script& script, Engine& engine, auto act) {
  std::string held;
  for (int turn = 0; turn < 40 && input.remaining_bytes() > 0; ++turn) {
    const int what = input.ConsumeIntegralInRange(0, 7);
    if (what < 3) {
      if (what < 2) held += some_message(input);
      const std::size_t size = what ? std::min<std::size_t>(number(input), held.size()) : -1;
      script.arrived += held.substr(0, size);
      held.erase(0, size);
    } else {
      act(what - 3);
    }
    for (int most = 8; most > 0 && engine.advance() == Progress::kMoved;) --most;
    engine.supervise(os::now());
  }
}

template <class Pointer>
auto* any_of(Input& input, const std::vector<Pointer>& calls) {
  return calls.empty() ? nullptr : calls[number(input) % calls.size()].get();
}

std::shared_ptr<rma::Window> some_window(Input& input, Subject& subject, Arrays& arrays) {
  const Type type = input.PickValueInArray({Type::kInt32, Type::kFloat32});
  const std::ptrdiff_t stride = input.ConsumeBool() ? 8 : 4;
  const rma::Memory memory(arrays.make(15 * stride + 4).data(), 4, {{16, stride}}, type, true);
  return std::make_shared<rma::Window>(kWindow, subject.membership, memory, 4);
}

}  // namespace

// A broadcast, of which the headers give the length and the descriptor. The group has a channel of
// its own, or shares the message engine's.
void fuzz_collectives(Input& input) {
  Subject subject;
  Arrays arrays;
  const auto planner = planner_for(0, 3, false);
  std::deque<CollectiveRequest> requests;
  Messages messages(subject.control);
  ChannelPool pool{subject.control, messages};
  const bool has_channel = input.ConsumeBool();
  Collectives engine(pool, subject.membership, kNeeds, has_channel);
  play(input, subject.byte_stream(has_channel ? kGroup : kMessageChannel), engine, [&](int what) {
    CollectiveRequest& request = requests.emplace_back();
    request.call.kind = Kind::kBroadcast, request.call.peer = 1;
    if (what > 0) request.call.out = vector_of(Type::kInt32, arrays.make(8 * what));
    request.prepare(*planner);
    request.signature = 3, request.number = engine.issue();
    engine.submit(request);
  });
}

void fuzz_messages(Input& input) {
  Subject subject;
  Arrays arrays;
  std::vector<std::unique_ptr<MessageRequest>> requests;
  Messages messages(subject.control);
  play(input, subject.byte_stream(kMessageChannel), messages, [&](int what) {
    if (what > 2) {
      if (Message* request = any_of(input, requests)) {
        what == 3 ? messages.abandon(*request, "interrupted") : void(messages.cancel(*request));
      }
      return;
    }
    const Kind kind = std::array{Kind::kSend, Kind::kRecv, Kind::kProbe}[what];
    const bool sends = kind == Kind::kSend;
    const int peer = !sends && input.ConsumeBool() ? -1 : 1;
    std::optional<std::int64_t> tag;
    std::span<std::byte> array;
    if (sends || input.ConsumeBool()) tag = number(input);
    if (sends || input.ConsumeBool()) {
      array = arrays.make(input.ConsumeBool() ? 70'000 : number(input) % 300);
    }
    requests.push_back(message(kind, peer, tag, array, input.ConsumeBool()));
    requests.back()->membership = subject.membership.get();
    messages.submit(*requests.back());
  });
}

// To a rank that serves a window and publishes values.
void fuzz_requests(Input& input) {
  Subject subject;
  Arrays arrays;
  rma::Target target(subject.control);
  const auto window = some_window(input, subject, arrays);
  target.open(window);
  std::vector<std::shared_ptr<rma::Publication>> publications;
  play(input, subject.byte_stream(kDownwardChannel), target, [&](int what) {
    if (what == 0) {
      target.close(*window, nullptr);
    } else if (what == 1) {
      if (auto* publication = any_of(input, publications)) target.withdraw(*publication);
    } else {
      const auto& publication = publications.emplace_back(std::make_shared<rma::Publication>());
      publication->membership = subject.membership;
      publication->name.assign(number(input) % 3, 'x');
      publication->parts = {arrays.make(4), arrays.make(what == 2 ? 300'000 : 0)};
      if (!(publication->for_anyone = input.ConsumeBool())) publication->missing = {1};
      target.publish(publication);
    }
  });
}

// To a rank that reads, writes and fetches.
void fuzz_replies(Input& input) {
  using rma::Verb;
  Subject subject;
  Arrays arrays;
  rma::RmaEngine rma_engine(subject.control);
  const auto window = some_window(input, subject, arrays);
  rma_engine.connect(*window, {16, 16, 16}, {});
  std::vector<std::shared_ptr<rma::Operation>> calls;
  play(input, subject.byte_stream(kUpwardChannel), *rma_engine.origin, [&](int what) {
    if (what == 0) {
      if (auto* call = any_of(input, calls)) rma_engine.origin->abandon(*call, "interrupted");
    } else if (what == 1) {
      const auto fetch = std::make_shared<rma::Fetch>(subject.membership, "a fetch", -1);
      for (int count = 1 + input.ConsumeBool(); count > 0; --count) {
        fetch->items.push_back({1, "x"});
      }
      if (input.ConsumeBool()) rma_engine.origin->tickets_ = kFirstCount;  // as after 2^32 others
      calls.push_back(fetch);
      const auto& waiting = rma_engine.origin->peers_[1].items;
      const std::size_t before = waiting.size();
      rma_engine.origin->submit(fetch);
      CHECK(waiting.size() == before + fetch->items.size());
    } else {
      const auto call = transfer(subject.membership, 1, what == 2 ? Verb::kWrite : Verb::kRead,
                                 arrays.make(4 + 4 * (number(input) % 16)), 0);
      calls.push_back(call);
      rma_engine.origin->submit(window, 1, call);
    }
  });
  rma_engine.close(*window);
}

}  // namespace coterie::testing
