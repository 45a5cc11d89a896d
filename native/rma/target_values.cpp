// The part of the target that serves values by name.
//
// A reader is served once for each publication, and its next fetch of the name waits for the next.
// It counts only when its receipt comes, so a fetch that fails can be made again.
#include "rma/target.hpp"

namespace coterie::rma {

bool Target::publish(std::shared_ptr<Publication> publication) {
  const Name name{publication->membership->health->id, publication->name};
  const auto lock = acquire();
  if (const auto live = publications_.find(name); live != publications_.end()) {
    // The caller may know by other means that the readers have it.
    for (const int rank : std::set(live->second->served)) drain(rank);
    finish_waits();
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
  const auto lock = acquire();
  if (publication.state != Publication::State::kLive) return;
  const auto live = publications_.find({publication.membership->health->id, publication.name});
  if (live == publications_.end() || live->second.get() != &publication) {  // never offered
    publication.snapshot.clear();
    publication.state = Publication::State::kWithdrawn;
    return;
  }
  retire(publication, Publication::State::kWithdrawn);
  finish_waits();
}

// The caller must hold a reference, since this drops the one in `publications_`.
void Target::retire(Publication& publication, Publication::State state) {
  const Name name{publication.membership->health->id, publication.name};
  for (int rank = 0; state == Publication::State::kWithdrawn && rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    for (auto& [ticket, fetch] : peer.fetches) {
      if (fetch.value.get() != &publication || fetch.part == publication.parts.size()) continue;
      if (fetch.part || fetch.moved)
        peer.retracting.push_back(ticket), active_.insert(rank), busy_ = true;
      std::erase(peer.sending, ticket);
      fetch = {name};
      waiting_.insert({name, {rank, ticket}});
    }
  }
  publications_.erase(name);
  publication.snapshot.clear();
  publication.state = state;
  waits_changed_ = true;
}

void Target::handle_own(const Header& header, std::string_view name) {
  const auto lock = acquire();
  handle_fetch_message(control_.rank(), header, name);
  finish_waits();
}

bool Target::copy_own(std::uint32_t ticket, std::vector<Bytes>& parts) {
  const auto lock = acquire();
  auto& fetches = peers_[control_.rank()].fetches;
  const auto found = fetches.find(ticket);
  if (found == fetches.end() || !found->second.value) return false;
  for (const auto part : found->second.value->parts) {
    parts.push_back({os::allocate(part.size()), part.size()});
    copy_bytes(parts.back().data.get(), part.data(), part.size());
  }
  found->second.part = parts.size();
  return true;
}

void Target::handle_fetch_message(int rank, const Header& header, std::string_view text) {
  if (header.flags != kFetch) return end_fetch(rank, header.call, header.flags == kReceipt);
  {
    std::lock_guard lock(control_.mutex);
    if (control_.has_closed(header.signature)) return;
  }
  const Name name{header.signature, text};
  peers_[rank].fetches[header.call] = {name};
  waiting_.insert({name, {rank, header.call}});
  grant(name);
}

void Target::end_fetch(int rank, std::uint32_t ticket, bool received) {
  Peer& peer = peers_[rank];
  const auto entry = peer.fetches.extract(ticket);
  if (!entry) return;
  const FetchRequest& fetch = entry.mapped();
  if (!fetch.value) {
    const auto [first, last] = waiting_.equal_range(fetch.name);
    waiting_.erase(std::find_if(
        first, last, [&](const auto& each) { return each.second == std::pair(rank, ticket); }));
    return;
  }
  Publication& publication = *fetch.value;
  if (publication.state != Publication::State::kLive) return;
  if (fetch.part < publication.parts.size()) std::erase(peer.sending, ticket);
  if (publication.for_anyone) return;
  publication.served.erase(rank);
  if (!received) return grant(fetch.name);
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
    peers_[rank].fetches.at(ticket).value = live->second;
    if (rank == control_.rank()) {
      control_.doorbell().ring(Doorbell::kOrigin);
    } else {
      peers_[rank].sending.push_back(ticket);
      active_.insert(rank);
      busy_ = true;
      wake_drivers();
    }
  }
}

bool Target::send_value(Peer& peer) {
  if (!peer.retracting.empty()) {
    if (!peer.channel.send({peer.retracting.front(), kRetract})) return false;
    return peer.retracting.pop_front(), true;
  }
  if (peer.sending.empty()) return false;
  const std::uint32_t ticket = peer.sending.front();
  FetchRequest& fetch = peer.fetches.at(ticket);
  const auto& parts = fetch.value->parts;
  const std::span<const std::byte> part = parts[fetch.part];
  const std::uint32_t size = std::min(peer.channel.chunk(), part.size() - fetch.moved);
  if (!peer.channel.send({ticket, kPart, parts.size() - fetch.part - 1, part.size(), size},
                         part.data() + fetch.moved)) {
    return false;
  }
  if ((fetch.moved += size) == part.size()) ++fetch.part, fetch.moved = 0;
  if (fetch.part == parts.size()) peer.sending.pop_front();
  return true;
}

}  // namespace coterie::rma
