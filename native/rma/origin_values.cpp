// The part of the origin that fetches values by name.
#include "rma/origin.hpp"

namespace coterie::rma {
namespace {

constexpr std::size_t kMostNamed = 4;

std::vector<int> owners_of_missing(const Fetch& fetch) {
  std::set<int> ranks;
  for (const Fetch::Item& item : fetch.items) {
    if (!item.whole) ranks.insert(item.rank);
  }
  return {ranks.begin(), ranks.end()};
}

// Names the values that the ranks to blame still owe.
SharedFailure in_full(const Fetch& fetch, Failure failure) {
  std::size_t count = 0;
  for (const Fetch::Item& item : fetch.items) {
    if (item.whole || !std::ranges::count(failure.blames, item.rank, &Blame::rank)) continue;
    if (++count == 1) failure.during = "fetch of " + item.words;
    if (count > 1 && count <= kMostNamed) failure.during += ", " + item.words;
  }
  if (count > kMostNamed) failure.during += " and " + std::to_string(count - kMostNamed) + " more";
  return std::make_shared<Failure>(std::move(failure));
}

}  // namespace

void Origin::submit(std::shared_ptr<Fetch> fetch) {
  const Nanos now = os::now();
  fetch->start_clock(now);
  const auto lock = acquire();
  const SharedFailure ending = ending_of(*fetch->membership);
  if (ending || fetch->items.empty()) return finish(*fetch, ending);
  fetch->missing = fetch->items.size();
  fetches_[fetch.get()] = fetch;
  for (Fetch::Item& item : fetch->items) {
    // A fetch may wait for so long that its ticket comes round again.
    do item.ticket = ++tickets_;
    while (!peers_[item.rank].items.try_emplace(item.ticket, fetch.get(), &item).second);
    enqueue(item.rank, {item.ticket, kFetch, fetch->membership->health->id}, item.name);
  }
  next_look_ = now;
  idle_ = false;
  wake_drivers();
}

void Origin::enqueue(int rank, Header header, std::string name) {
  busy_.insert(rank);
  if (rank == control_.rank()) return target_.handle_own(header, name);
  header.size = name.size();
  Peer& peer = peers_[rank];
  if (!peer.ended) peer.outgoing.push_back({header, std::move(name)});
}

bool Origin::send_queued(Peer& peer) {
  bool sent = false;
  for (; !peer.outgoing.empty(); peer.outgoing.pop_front(), sent = true) {
    if (!peer.channel.send(peer.outgoing.front().header, peer.outgoing.front().name.data())) break;
  }
  return sent;
}

bool Origin::receive_value(Peer& peer, const Header& header) {
  const auto found = peer.items.find(header.call);
  if (found == peer.items.end()) return peer.channel.payload() != nullptr;
  const auto [fetch, item] = found->second;
  if (header.flags == kRetract) {
    item->parts.clear(), item->left = 0;
    return true;
  }
  if (item->left == 0) {
    item->parts.push_back({os::allocate(header.total), header.total});
    item->left = header.total;
  }
  if (header.size > item->left || item->whole) throw BadFrame();
  const Bytes& part = item->parts.back();
  std::byte* const into = part.data.get() + part.size - item->left;
  if (header.size > 0) {
    const std::byte* const data = peer.channel.payload(into);
    if (!data) return false;
    if (data != into) copy_bytes(into, data, header.size);
  }
  item->whole = (item->left -= header.size) == 0 && header.signature == 0;
  if (item->whole && --fetch->missing == 0) end(*fetch, nullptr);
  return true;
}

bool Origin::collect_own() {
  for (const auto& [ticket, entry] : peers_[control_.rank()].items) {
    const auto [fetch, item] = entry;
    if (item->whole || !(item->whole = target_.copy_own(ticket, item->parts))) continue;
    if (--fetch->missing == 0) end(*fetch, nullptr);
    return true;
  }
  return false;
}

// Owners get receipts only for a fetch that returns, so one that fails has used nothing up.
void Origin::end(Fetch& fetch, SharedFailure failure) {
  const auto held = fetches_.extract(&fetch);
  for (const Fetch::Item& item : fetch.items) peers_[item.rank].items.erase(item.ticket);
  const bool succeeded = !failure && !fetch.cancelled;
  if (!succeeded || !fetch.awaits_confirmation) send_receipts(fetch, succeeded);
  finish(fetch, std::move(failure));
}

void Origin::confirm(Fetch& fetch) {
  const auto lock = acquire();
  if (fetch.awaits_confirmation && !fetch.failure) send_receipts(fetch, true), update_idle();
}

void Origin::undo(Operation& call) {
  Fetch* const fetch = dynamic_cast<Fetch*>(&call);
  if (!fetch) return;
  const auto lock = acquire();
  if (!fetch->awaits_confirmation || fetch->failure) return;
  fetch->cancelled = true;
  send_receipts(*fetch, false), update_idle();
}

void Origin::send_receipts(Fetch& fetch, bool received) {
  fetch.awaits_confirmation = false;
  if (peers_.empty()) return;  // the world has ended
  for (Fetch::Item& item : fetch.items) {
    // An owner that doesn't read must not make requests pile up.
    const auto is_request = [&](const Outgoing& each) { return each.header.call == item.ticket; };
    if (received || std::erase_if(peers_[item.rank].outgoing, is_request) == 0) {
      enqueue(item.rank, {item.ticket, received ? kReceipt : kCancel});
    }
    if (!received) item.parts.clear();
  }
  try {
    for (const Fetch::Item& item : fetch.items) send_queued(peers_[item.rank]);
  } catch (const std::exception&) {
    // They stay, and the next round tries again.
  }
}

void Origin::supervise_fetch(Fetch& fetch, Nanos now) {
  if (fetch.is_done()) return;
  next_look_ = std::min(next_look_, fetch.deadline);
  SharedFailure failure = find_failure(fetch, owners_of_missing(fetch), now);
  if (!failure) return;
  if (failure->kind == Failure::Kind::kClosed) return end(fetch, failure);
  if (failure->kind == Failure::Kind::kLost) {
    for (const Blame& blame : failure->blames) drain(blame.rank);
    if (fetch.is_done() || !(failure = find_failure(fetch, owners_of_missing(fetch), now))) return;
  }
  record_loss(fetch, *failure);
  end(fetch, in_full(fetch, *failure));
}

}  // namespace coterie::rma
