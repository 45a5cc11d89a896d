#include "engine/channel.hpp"

#include <algorithm>
#include <system_error>

namespace coterie {

Channel::Channel(ControlPlane& control, std::shared_ptr<GroupHealth> health,
                 const std::vector<int>& ranks, Capacity capacity, PeerTraffic* traffic)
    : control_(control),
      health_(std::move(health)),
      capacity_(capacity),
      bell_(Doorbell::bit_of(health_->id)),
      traffic_(traffic),
      routes_(ranks.size()) {
  for (std::size_t member = 0; member < ranks.size(); ++member) {
    Route& route = routes_[member];
    route.rank = ranks[member];
    route.local = control.peer(route.rank).local;
    route.reader = readers_.size();
    if (route.local) readers_.push_back(member);
  }
}

void Channel::make_outbox() {
  // With no other rank to read it, the ring is scratch space, of which little is ever touched.
  const bool has_readers = std::ranges::any_of(
      readers_, [&](int member) { return routes_[member].rank != control_.rank(); });
  std::vector<int> nodes;
  for (const int member : readers_) nodes.push_back(control_.peer(routes_[member].rank).node);
  outbox_.emplace(shm::Dimensions{readers_.size(), capacity_.depth, capacity_.bytes,
                                  capacity_.pair_buffer_bytes},
                  has_readers, nodes);
}

void Channel::open() {
  if (outbox_) return;
  const std::lock_guard sharing(control_.sharing);
  std::unique_lock lock(control_.mutex, std::defer_lock);
  try {
    make_outbox();
    lock.lock();
  } catch (const std::system_error& error) {
    if (!os::is_shortage(error.code().value())) throw;
    lock.lock();
    control_.spare_descriptors().lend_to([&] { make_outbox(); });
  }
  const os::SharedFd segment = outbox_->take_descriptor();
  for (const int member : readers_) {
    Route& route = routes_[member];
    route.pair_buffers.add_own(outbox_->pair_buffers(route.reader), capacity_.pair_buffer_bytes);
    if (route.rank != control_.rank()) {
      control_.share_outbox(health_->id, route.rank, route.reader, segment);
      continue;
    }
    route.inbox = shm::Inbox(outbox_->segment(), route.reader);
    route.pair_buffers.add_theirs(route.inbox.pair_buffers(), capacity_.pair_buffer_bytes);
    route.segment = &control_.local_links().own();
    route.doorbell = &control_.doorbell();
  }
}

// Picks up whatever the service thread has received for this member's channel.
void Channel::attach(int member) {
  Route& route = routes_[member];
  const std::uint64_t news = control_.news();
  if (std::exchange(route.news, news) == news) return;
  std::lock_guard lock(control_.mutex);
  if (route.local && (route.segment = control_.local_links().segment(route.rank))) {
    route.doorbell = &route.segment->doorbell();
  }
  route.arena = control_.peer(route.rank).arena.get();
  const auto entry = health_->endpoints.extract(route.rank);
  if (!entry) return;
  if (route.local) {
    route.mapping = std::move(entry.mapped().outbox);
    route.inbox = shm::Inbox(route.mapping.data(), entry.mapped().reader);
    route.pair_buffers.add_theirs(route.inbox.pair_buffers(), capacity_.pair_buffer_bytes);
  } else {
    route.stream = std::make_unique<tcp::Stream>(std::move(entry.mapped().byte_stream));
    route.fragile = route.stream->byte_stream().is_fragile();
  }
}

// Keeps the channel's totals in step with what `use` does to a stream.
template <class Use>
auto Channel::with_stream(int member, Use use) {
  tcp::Stream& stream = *routes_[member].stream;
  activity_ -= stream.activity();
  backlog_ -= stream.backlog();
  const auto result = use(stream);
  activity_ += stream.activity();
  backlog_ += stream.backlog();
  if (routes_[member].fragile || stream.read_ended()) report_trouble(routes_[member]);
  return result;
}

void Channel::report_trouble(Route& route) {
  const std::string_view trouble = route.stream->byte_stream().trouble();
  if (trouble.empty() || std::exchange(route.reported, true)) return;
  std::lock_guard lock(control_.mutex);
  control_.connections().report_trouble(route.rank, trouble,
                                        route.fragile ? Ending::kUnreachable : Ending::kAltered);
}

bool Channel::admit(int member, std::size_t size) {
  Route& route = routes_[member];
  if (!route.doorbell && !route.stream) attach(member);
  if (route.local) {
    if (route.doorbell && outbox_->has_slot(route.reader)) return true;
  } else if (!route.stream) {
    if (!std::exchange(route.requested, true)) {
      std::lock_guard lock(control_.mutex);
      control_.request_stream(*health_, route.rank);
    }
  } else if (!route.stream->write_ended()) {
    if (backlog_ + size <= capacity_.bytes) return true;
    member = std::ranges::max_element(
                 routes_, {},
                 [](const Route& each) { return each.stream ? each.stream->backlog() : 0; }) -
             routes_.begin();
  }
  block(member, true);
  return false;
}

void Channel::post_stream(int member, Header header, const std::byte* payload) {
  with_stream(member, [&](tcp::Stream& stream) { return stream.send(header, payload), 0; });
  if (routes_[member].fragile) unsettled_ = routes_[member].in_flight = true;
}

[[gnu::noinline]] void Channel::lend(std::span<const int> to, Header header, Offer where) {
  for (const int member : to) {
    traffic_[member].sent += header.size;
    unsettled_ = routes_[member].on_loan = true;
    post_local(member, header, &where, sizeof where);
  }
}

const Header* Channel::slow_header(int member) {
  Route& route = routes_[member];
  if (!route.stream) attach(member);
  if (route.inbox) return header(member);
  const Header* next =
      route.stream ? with_stream(member, [](tcp::Stream& stream) { return stream.header(); })
                   : nullptr;
  if (!next) block(member, false);
  return next;
}

const std::byte* Channel::slow_payload(int member, std::byte* into) {
  Route& route = routes_[member];
  if (route.local) return reach(member, place(route), route.slot->header.size);
  const std::byte* data =
      with_stream(member, [&](tcp::Stream& stream) { return stream.payload(into); });
  if (!data) block(member, false);
  return data;
}

Offer Channel::offer(int member) const {
  Offer where;
  std::memcpy(&where, routes_[member].slot->payload, sizeof where);
  return where;
}

[[gnu::noinline]] bool Channel::still_lent(int member) {
  if (!routes_[member].inbox.revoked()) return true;
  block(member, false);
  return false;
}

void Channel::release_stream(int member) {
  tcp::Stream& stream = *routes_[member].stream;
  traffic_[member].received += stream.header()->size;
  stream.release();
}

void Channel::flush() {
  for (std::size_t member = 0; backlog_ && member < routes_.size(); ++member) {
    if (!routes_[member].stream) continue;
    with_stream(member, [](tcp::Stream& stream) { return stream.flush(), 0; });
  }
}

bool Channel::slow_settled() {
  for (std::size_t member = 0; member < routes_.size(); ++member) {
    Route& route = routes_[member];
    for (int polls = polls_; route.on_loan; os::relax()) {
      route.on_loan = !outbox_->all_released(route.reader);
      if (!route.on_loan || --polls <= 0) break;
    }
    if (route.in_flight && !route.stream->backlog()) {
      route.in_flight = !with_stream(
          member, [](tcp::Stream& stream) { return stream.byte_stream().delivered(); });
    }
    if (route.on_loan || route.in_flight || (route.stream && route.stream->backlog())) {
      block(member, true);
      return false;
    }
  }
  unsettled_ = false;
  return true;
}

bool Channel::delivered() {
  return std::ranges::all_of(routes_, [](const Route& route) {
    return !route.stream || route.stream->write_ended() || route.stream->read_ended() ||
           (!route.stream->backlog() && route.stream->byte_stream().delivered());
  });
}

bool Channel::is_cut(int member) const {
  const Route& route = routes_[member];
  if (!route.stream) return false;
  return route.stream->read_ended() || (awaits_room_ && route.stream->write_ended());
}

Nanos Channel::quiet_after(int member) const {
  const Route& route = routes_[member];
  if (route.local || is_cut(member)) return 0;
  // The dead process's kernel goes on sending what it had written, and then ends the stream.
  // With no stream, one may be a moment from the end of its handshake.
  return route.stream ? 5 * kSecond : 200 * kMillisecond;
}

void Channel::arm(int sender, bool for_room) {
  if (for_room && outbox_) outbox_->want_room(wants_room_ = true);
  for (std::size_t member = 0; member < routes_.size(); ++member) {
    const tcp::Stream* stream = routes_[member].stream.get();
    if (!stream) continue;
    unsigned interest = 0;
    // Data that this rank isn't ready to read would ring at once, and again after every arming.
    const bool reading = static_cast<int>(member) == sender;
    if (reading && !stream->read_ended()) interest |= os::Poller::kRead;
    const bool settling =
        for_room && routes_[member].in_flight && static_cast<int>(member) == awaited_;
    if ((stream->backlog() || settling) && !stream->write_ended()) interest |= os::Poller::kWrite;
    if (interest)
      stream->byte_stream().watch(control_.poller(), interest, ControlPlane::stream_tag(own_bell_));
  }
}

}  // namespace coterie
