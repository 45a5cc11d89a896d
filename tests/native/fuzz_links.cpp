// Targets for what arrives on a new connection, on a control link and on a stream.
#include <sys/socket.h>

#include "fuzz.hpp"

namespace coterie::testing {
namespace {

struct Pair {
  Pair() {
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    near = os::Fd::adopt(ends[0]), far = os::Fd::adopt(ends[1]);
  }
  os::Fd near, far;
};

// Mostly a well-formed frame, of any fields.
std::string some_frame(Input& input) {
  if (input.ConsumeIntegral<std::uint8_t>() > 240) return input.ConsumeRandomLengthString(64);
  Frame frame(static_cast<Topic>(input.ConsumeIntegralInRange(0, 15)));
  for (int count = input.ConsumeIntegralInRange(0, 14); count > 0; --count) {
    input.ConsumeIntegral<std::uint8_t>() > 224 ? frame.text(input.ConsumeRandomLengthString(8))
                                                : frame.number(number(input));
  }
  return {reinterpret_cast<const char*>(frame.bytes().data()), frame.bytes().size()};
}

// Python explains a failure by its first blame, and looks the ranks up.
void check_explicable(const Task& task) {
  if (!task.is_done() || !task.failure) return;
  CHECK(!task.failure->blames.empty());
  for (const Blame& blame : task.failure->blames) CHECK(0 <= blame.rank && blame.rank < 3);
}

}  // namespace

// Frames from a proven member, while a call of each engine waits for it.
void fuzz_control(Input& input) {
  Subject subject;
  ControlPlane& control = subject.control;
  Pair link;
  Connections& connections = control.connections();
  const std::uint64_t tag = connections.add({.socket = std::move(link.near), .peer = 1});
  connections.peers_[1].links = connections.peers_[1].proven = 1;
  connections.peers_[1].writing = tag;

  std::byte in[4] = {}, out[4];
  const auto planner = planner_for(0, 3, false);
  const auto total = sum(*planner, in, out);
  const auto receive = message(Kind::kRecv, 1, 0, out);
  Messages messages(control);
  receive->membership = subject.membership.get();
  messages.submit(*receive);
  ChannelPool pool{control, messages};
  Collectives collectives(pool, subject.membership, kNeeds, true);
  total->number = collectives.issue();
  collectives.submit(*total);
  rma::RmaEngine rma_engine(control);
  const auto window = std::make_shared<rma::Window>(
      kWindow, subject.membership, rma::Memory(out, 4, {{1, 4}}, Type::kInt32, false), 4);
  rma_engine.target->open(window);
  rma_engine.connect(*window, {1, 1, 1}, {});
  const auto put = transfer(subject.membership, 1, rma::Verb::kWrite, in, 0);
  rma_engine.origin->submit(window, 1, put);

  Engine* const engines[] = {&collectives, &messages, rma_engine.origin.get(),
                             rma_engine.target.get()};
  for (Nanos now = os::now(); input.remaining_bytes() > 0; now += 10 * kMillisecond) {
    const std::string bytes = some_frame(input);
    os::write(link.far, std::as_bytes(std::span(bytes)));
    connections.on_ready(tag);
    for (Engine* engine : engines) engine->advance(), engine->supervise(now);
    for (const Task* task : std::initializer_list<Task*>{total.get(), receive.get(), put.get()}) {
      check_explicable(*task);
    }
  }
  rma_engine.close(*window);
}

// Two real ends, and between them the input, which cuts up, changes and adds bytes.
void fuzz_handshake(Input& input) {
  Pair sockets[2];
  using State = tls::Session::State;
  const bool is_member = input.ConsumeBool();
  const tls::Key key{1}, another{2};
  tls::Session server([&](std::string_view) { return &key; }),
      client(is_member ? key : another, "identity");
  tls::Session* const ends[] = {&server, &client};
  State states[2] = {};
  std::string sent[2], got[2];  // by sender
  for (int turn = 0; turn < 2000; ++turn) {
    const int from = turn % 2, to = 1 - from;
    std::string piece(1 + input.ConsumeIntegral<std::uint8_t>(), '\0');
    piece.resize(os::read(sockets[from].far, std::as_writable_bytes(std::span(piece))).bytes);
    sent[from] += piece;
    if (const auto harm = input.ConsumeIntegral<std::uint8_t>(); harm > 250) {
      piece += input.ConsumeRandomLengthString(80);
    } else if (harm > 240 && !piece.empty()) {
      piece[harm % piece.size()] ^= input.ConsumeIntegral<char>();
    }
    got[from] += piece;
    os::write(sockets[to].far, std::as_bytes(std::span(piece)));
    if (states[to] == State::kPending) states[to] = ends[to]->shake_hands(sockets[to].near);
    if (states[0] != State::kPending && states[1] != State::kPending) break;
  }
  const bool accepted = states[0] == State::kOpen, connected = states[1] == State::kOpen;
  if (!is_member) return CHECK(!accepted && !connected);
  if (accepted) CHECK(server.identity() == "identity");
  if (connected) CHECK(accepted);
  if (got[0] == sent[0] && got[1] == sent[1]) CHECK(accepted && connected);
}

// However the bytes are cut up, the stream must find the messages that lie in them.
void fuzz_stream(Input& input) {
  std::string bytes;
  for (int count = input.ConsumeIntegralInRange(0, 6); count > 0; --count) {
    Header header{.size = static_cast<std::uint32_t>(number(input))};
    header.stamp = number(input);
    if (input.ConsumeIntegral<std::uint8_t>() > 250) header.location = Location::kLent;
    append(bytes, header);
    const std::size_t size = std::min<std::size_t>(header.size + header.stamp % 64, 20'000);
    for (std::size_t i = 0; i < size; ++i) bytes += static_cast<char>(i % 251);
  }
  bytes += input.ConsumeRandomLengthString(64);

  auto owned = std::make_unique<Script>();
  Script& script = *owned;
  tcp::Stream stream(std::move(owned));
  std::size_t fed = 0, at = 0;
  const auto get = [&](auto attempt) {
    for (;;) {
      const bool is_dry = script.arrived.empty();
      if (const auto result = attempt(); result || stream.read_ended()) return result;
      if (is_dry && fed == bytes.size()) return decltype(attempt()){};
      const std::string piece = bytes.substr(fed, input.remaining_bytes() ? number(input) : -1);
      script.arrived += piece, fed += piece.size();
    }
  };
  while (const Header* header = get([&] { return stream.header(); })) {
    CHECK(std::memcmp(header, &bytes[at], sizeof *header) == 0 && header->size <= kLargestPayload);
    at += sizeof *header + header->stamp;
    const std::size_t size = header->size;
    const os::Memory into = input.ConsumeBool() ? os::allocate(size) : nullptr;
    const std::byte* const payload = get([&] { return stream.payload(into.get()); });
    CHECK((payload != nullptr) == (at + size <= bytes.size()));
    if (!payload) return;
    CHECK(std::memcmp(payload, &bytes[at], size) == 0);
    CHECK(reinterpret_cast<std::uintptr_t>(payload) % 16 == 0);
    at += size;
    stream.release();
  }
  CHECK(stream.read_ended() || bytes.size() - at < 2 * sizeof(Header));
}

}  // namespace coterie::testing

// The target is named by the argument --target=NAME.
static void (*target)(coterie::testing::Input&);

extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  using namespace coterie::testing;
  const std::map<std::string, decltype(target)> targets = {
      {"control", fuzz_control},         {"handshake", fuzz_handshake}, {"stream", fuzz_stream},
      {"collectives", fuzz_collectives}, {"messages", fuzz_messages},   {"requests", fuzz_requests},
      {"replies", fuzz_replies}};
  for (const std::string argument : std::span(*arguments, *count)) {
    if (argument.starts_with("--target=")) target = targets.at(argument.substr(9));
  }
  CHECK(target);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  coterie::testing::Input input(data, size);
  target(input);
  return 0;
}
