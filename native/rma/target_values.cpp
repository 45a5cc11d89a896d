// The part of the target that serves values by name.
//
// A reader is served once for each publication, and its next fetch of the name waits for the next.
// It counts only when its receipt comes, so a fetch that fails can be made again.
#include "rma/target.hpp"

namespace coterie::rma {

bool Target::publish(std::shared_ptr<Publication> publication) {
  const Name name{publication->membership->health->id, publication->name};
  const auto lock = enter();
  if (const auto live = publications_.find(name); live != publications_.end()) {
    // The caller may know by other means that the readers have it.
    for (const int rank : std::set(live->second->served)) drain(rank);
    settle_all();
    if (publications_.contains(name)) return false;
  }
  if (ending_of(*publication->membership)) {
    publication->snapshot.clear();
    publication->state = Publication::State::kWithdrawn;
  } else if (!publication->for_anyone && publication->missing.empty()) {
    publication->snapshot.clear();
    publication->state = Publication::State::kDelivered;
  } else {
    publications_[name] = std::move(publication);
    grant(name);
  }
  return true;
}

void Target::withdraw(Publication& publication) {
  const auto lock = enter();
  if (publication.state != Publication::State::kLive) return;
  const auto live = publications_.find({publication.membership->health->id, publication.name});
  if (live == publications_.end() || live->second.get() != &publication) {  // never offered
    publication.snapshot.clear();
    publication.state = Publication::State::kWithdrawn;
    return;
  }
  retire(publication, Publication::State::kWithdrawn);
  settle_all();
}

// The caller holds on to the publication.
void Target::retire(Publication& publication, Publication::State state) {
  const Name name{publication.membership->health->id, publication.name};
  for (int rank = 0; state == Publication::State::kWithdrawn && rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    for (auto& [ticket, ask] : peer.asks) {
      if (ask.value.get() != &publication || ask.part == publication.parts.size()) continue;
      if (ask.part || ask.moved) peer.retracting.push_back(ticket), busy_ = true;
      std::erase(peer.sending, ticket);
      ask = {name};
      waiting_.insert({name, {rank, ticket}});
    }
  }
  publications_.erase(name);
  publication.snapshot.clear();
  publication.state = state;
  stirred_ = true;
}

void Target::hear_own(const Header& header, std::string_view name) {
  const auto lock = enter();
  hear(control_.rank(), header, name);
  settle_all();
}

bool Target::copy_own(std::uint32_t ticket, std::vector<Bytes>& parts) {
  const auto lock = enter();
  auto& asks = peers_[control_.rank()].asks;
  const auto found = asks.find(ticket);
  if (found == asks.end() || !found->second.value) return false;
  for (const auto part : found->second.value->parts) {
    parts.push_back({os::allocate(part.size()), part.size()});
    copy_bytes(parts.back().data.get(), part.data(), part.size());
  }
  found->second.part = parts.size();
  return true;
}

void Target::hear(int rank, const Header& header, std::string_view text) {
  if (header.flags != kAsk) return end_ask(rank, header.call, header.flags == kReceipt);
  {
    std::lock_guard lock(control_.mutex);
    if (control_.has_closed(header.signature)) return;
  }
  const Name name{header.signature, text};
  peers_[rank].asks[header.call] = {name};
  waiting_.insert({name, {rank, header.call}});
  grant(name);
}

void Target::end_ask(int rank, std::uint32_t ticket, bool received) {
  Peer& peer = peers_[rank];
  const auto entry = peer.asks.extract(ticket);
  if (!entry) return;
  const Ask& ask = entry.mapped();
  if (!ask.value) {
    const auto [first, last] = waiting_.equal_range(ask.name);
    waiting_.erase(std::find_if(
        first, last, [&](const auto& each) { return each.second == std::pair(rank, ticket); }));
    return;
  }
  Publication& publication = *ask.value;
  if (publication.state != Publication::State::kLive) return;
  if (ask.part < publication.parts.size()) std::erase(peer.sending, ticket);
  if (publication.for_anyone) return;
  publication.served.erase(rank);
  if (!received) return grant(ask.name);
  publication.missing.erase(rank);
  if (publication.missing.empty()) retire(publication, Publication::State::kDelivered);
}

// Gives a live value to those that wait for it and may have it.
void Target::grant(const Name& name) {
  const auto live = publications_.find(name);
  if (live == publications_.end()) return;
  Publication& publication = *live->second;
  for (auto [next, last] = waiting_.equal_range(name); next != last;) {
    const auto entry = next++;
    const auto [rank, ticket] = entry->second;
    if (!publication.for_anyone &&
        !(publication.missing.contains(rank) && publication.served.insert(rank).second)) {
      continue;
    }
    waiting_.erase(entry);
    peers_[rank].asks.at(ticket).value = live->second;
    if (rank == control_.rank()) {
      control_.doorbell().ring(Doorbell::kOrigin);
    } else {
      peers_[rank].sending.push_back(ticket);
      busy_ = true;
      wake_drivers();
    }
  }
}

bool Target::send_value(Peer& peer) {
  if (!peer.retracting.empty()) {
    if (!peer.line.send({peer.retracting.front(), kRetract})) return false;
    return peer.retracting.pop_front(), true;
  }
  if (peer.sending.empty()) return false;
  const std::uint32_t ticket = peer.sending.front();
  Ask& ask = peer.asks.at(ticket);
  const auto& parts = ask.value->parts;
  const std::span<const std::byte> part = parts[ask.part];
  const std::uint32_t size = std::min(peer.line.chunk(), part.size() - ask.moved);
  if (!peer.line.send({ticket, kPart, parts.size() - ask.part - 1, part.size(), size},
                      part.data() + ask.moved)) {
    return false;
  }
  if ((ask.moved += size) == part.size()) ++ask.part, ask.moved = 0;
  if (ask.part == parts.size()) peer.sending.pop_front();
  return true;
}

}  // namespace coterie::rma
