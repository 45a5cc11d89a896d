// The part of the target that serves windows.
#include "rma/target.hpp"

namespace coterie::rma {
namespace {

// A message this large is likely one of many, whose pages would only crowd the cache.
constexpr std::size_t kLeastStreamed = 96 << 10;

}  // namespace

void Target::open(std::shared_ptr<Window> window) {
  const auto lock = acquire();
  windows_[window->id] = window;
}

void Target::close(Window& window, const SharedFailure& ending) {
  const auto lock = acquire();
  window.ending = ending;
  windows_.erase(window.id);
  waits_changed_ = true;
  finish_waits();
}

bool Target::has_users(const Window& window) {
  const auto lock = acquire();
  if (window.ending) return false;
  if (news_ != control_.news()) take_news(), finish_waits();
  std::lock_guard control_lock(control_.mutex);
  return std::ranges::any_of(window.membership->ranks, [&](int rank) {
    return rank != control_.rank() && !window.dropped.contains(rank) &&
           !window.quits.contains(rank) && !absence(control_, *window.membership->health, rank);
  });
}

std::vector<std::shared_ptr<Window>> Target::windows_of(const Membership& membership) {
  const auto lock = acquire();
  std::vector<std::shared_ptr<Window>> found;
  for (const auto& [id, window] : windows_) {
    if (window->membership.get() == &membership) found.push_back(window);
  }
  return found;
}

void Target::perform(Window& window, std::span<const Request> chain) {
  const auto lock = acquire();
  Copier copier;
  for (const auto& [verb, op, signalled, type, size, offset, local, pin, number] : chain) {
    if (!window.memory.admits(verb, op, offset, size)) {
      throw QueueError(QueueError::Kind::kBroken, "a request doesn't fit the window");
    }
    if (verb == Verb::kNotify) {
      ++window.notifications[{control_.rank(), offset}], waits_changed_ = true;
    } else {
      window.memory.perform(verb, op, offset, size, is_atomic(verb) ? local + size : local, local,
                            copier);
    }
  }
  copier.finish();
  finish_waits();
}

// This and those below return whether they have consumed the message.
bool Target::receive_requests(int rank, const Header& header) {
  const auto found = windows_.find(header.signature);
  if (found == windows_.end()) return refuse(rank, header, "has closed the window");
  Window& window = *found->second;
  if (window.quits.contains(rank)) return refuse(rank, header, "no longer serves this rank");
  return (header.flags & ~kWantsReply) == kStore ? store(rank, header, window)
                                                 : run_chain(rank, header, window);
}

std::optional<Blame> Target::closing_of(const Window& window, int rank) {
  const auto lock = acquire();
  const auto quit = window.quits.find(rank);
  if (quit == window.quits.end() || quit->second.cause != Cause::kRevoked) return {};
  return quit->second;
}

bool Target::store(int rank, const Header& header, Window& window) {
  if (!window.memory.admits(Verb::kWrite, {}, header.total, header.size)) {
    return refuse_range(rank, header, window);
  }
  Peer& peer = peers_[rank];
  std::byte* const into = window.memory.at(header.total);
  const std::byte* const data = peer.channel.payload(into);
  if (!data) return false;
  const bool replies = header.flags & kWantsReply;
  std::byte* const room = replies ? peer.channel.reserve(0) : nullptr;
  if ((peer.blocked = replies && !room)) return false;
  if (data != into) {
    Copier copier;
    window.memory.perform(Verb::kWrite, {}, header.total, header.size, data, {}, copier);
  }
  if (replies) peer.channel.post({header.call, kDone, window.id}, room);
  return true;
}

bool Target::run_chain(int rank, const Header& header, Window& window) {
  Peer& peer = peers_[rank];
  const std::byte* const payload = peer.channel.payload();
  if (!payload) return false;
  if (header.total > header.size / sizeof(Entry)) return refuse_range(rank, header, window);
  const std::span entries(reinterpret_cast<const Entry*>(payload), header.total);
  const Memory& memory = window.memory;
  const bool replies = header.flags & kWantsReply;
  std::size_t size = entries.size_bytes(), returned = 0;
  bool fits = true;
  for (const Entry& entry : entries) {
    fits &= memory.admits(entry.verb, entry.op, entry.offset, entry.size);
    size += entry.room(), returned += entry.returned();
  }
  if (!fits || size != header.size || returned > (replies ? peer.channel.chunk() : 0)) {
    return refuse_range(rank, header, window);
  }

  std::byte* const room = replies ? peer.channel.reserve(returned) : nullptr;
  if ((peer.blocked = replies && !room)) return false;
  const Header reply{header.call, kDone, window.id, 0, static_cast<std::uint32_t>(returned)};
  if (entries.size() == 1 && entries[0].verb == Verb::kRead && memory.at(0)) {
    return peer.channel.post(reply, memory.at(entries[0].offset)), true;
  }
  const std::byte* in = payload + entries.size_bytes();
  std::byte* out = room;
  Copier copier(header.size >= kLeastStreamed && returned == 0);
  for (const Entry& entry : entries) {
    if (entry.verb == Verb::kNotify) {
      ++window.notifications[{rank, entry.offset}], waits_changed_ = true;
    } else {
      memory.perform(entry.verb, entry.op, entry.offset, entry.size, in, out, copier);
    }
    in += entry.room(), out += entry.returned();
  }
  copier.finish();
  if (replies) peer.channel.post(reply, room);
  return true;
}

bool Target::refuse(int rank, const Header& header, std::string_view why) {
  Peer& peer = peers_[rank];
  if (!peer.channel.payload()) return false;
  // A later message wants a reply if this one doesn't, and is refused as well.
  if (!(header.flags & kWantsReply)) return true;
  const std::uint32_t size = why.size();
  peer.blocked = !peer.channel.send({header.call, kRefusal, header.signature, 0, size}, why.data());
  return !peer.blocked;
}

bool Target::refuse_range(int rank, const Header& header, Window& window) {
  window.quits.emplace(rank, Blame{rank, Cause::kGaveUp, "its request didn't fit the window"});
  waits_changed_ = true;
  return refuse(rank, header, "refused a request that doesn't fit its window");
}

}  // namespace coterie::rma
