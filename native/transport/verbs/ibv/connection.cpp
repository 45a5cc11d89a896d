// A queue pair.
#include <arpa/inet.h>

#include <algorithm>
#include <cstring>

#include "transport/verbs/ibv/port.hpp"

namespace coterie::verbs {
namespace {

// How many requests or completions go to the driver at once.
constexpr std::size_t kBurst = 32;
// A payload up to this size goes in the request, which saves the adapter a trip to memory.
constexpr std::uint32_t kInline = 128;
// As in NCCL, a packet is sent again 7 times, 4.096 µs × 2^20 apart, which outlasts a link that is
// down for 30 s. A dead peer doesn't take that long: its sockets end.
constexpr std::uint8_t kTimeout = 20, kRetries = 7;
// 7 means for ever as a count of receiver-not-ready retries, and on Soft-RoCE as either count.
constexpr std::uint8_t kFiniteRetries = 6;
constexpr std::uint32_t kSoftRoceVendor = 0xffffff;
constexpr std::chrono::milliseconds kBetweenAttempts{100};
constexpr int kMostReads = 16;

Fault fault_of(ibv_wc_status status) {
  const std::string words = ibv().wc_status_str(status);
  if (status == IBV_WC_RETRY_EXC_ERR) {
    return {Fault::Kind::kSilence, "RDMA requests got no answer (" + words + ")"};
  }
  return {status == IBV_WC_REM_ACCESS_ERR ? Fault::Kind::kRefusal : Fault::Kind::kOther,
          "an RDMA request failed (" + words + ")"};
}

Fault fault_of(ibv_event_type event) {
  return {Fault::Kind::kOther, event == IBV_EVENT_CQ_ERR
                                   ? "the RDMA completion queue overran, and completions were lost"
                                   : std::string("the RDMA device reported a fault (") +
                                         ibv().event_type_str(event) + ")"};
}

}  // namespace

class Connection final : public QueuePair {
 public:
  Connection(std::shared_ptr<Port> port, std::size_t requests, std::size_t arrivals);

  Limits limits() const override { return limits_; }
  Address address() const override;
  void connect(const Address& other, const KeepTrying& keep_trying) override;
  std::size_t post(std::span<const Work> chain) override;
  void expect(std::size_t count) override;
  std::size_t poll(std::span<Completion> out) override;
  const std::optional<Fault>& fault() const override { return fault_; }
  void watch(os::Poller& poller, std::uint64_t tag) override;

 private:
  ibv_send_wr request_for(const Work& work, ibv_sge& piece) const;
  void note(Fault fault);
  void note(const char* what, int error);

  const std::shared_ptr<Port> port_;
  Alarm alarm_;
  Owned<ibv_comp_channel> channel_;
  os::BorrowedFd channel_fd_;
  Owned<ibv_cq> completions_;
  Owned<ibv_qp> pair_;
  Limits limits_{};
  std::uint32_t inline_ = 0, first_packet_ = 0;
  std::optional<Fault> fault_;
};

std::unique_ptr<QueuePair> Port::make_queue_pair(std::size_t requests, std::size_t arrivals) {
  return std::make_unique<Connection>(shared_from_this(), requests, arrivals);
}

Connection::Connection(std::shared_ptr<Port> port, std::size_t requests, std::size_t arrivals)
    : port_(std::move(port)) {
  ibv_context* const context = port_->context_.get();
  if (requests > 0) {
    channel_ = own(ibv().create_comp_channel(context), ibv().destroy_comp_channel,
                   "making a completion channel");
    channel_fd_ = os::BorrowedFd(channel_->fd);
    os::make_nonblocking(channel_fd_.fd());
  }
  // Drivers count a large request as several, so a queue as long as the stated limit may be
  // refused.
  const std::size_t most = std::min(port_->device_.max_qp_wr, port_->device_.max_cqe) / 4;
  requests = std::clamp<std::size_t>(requests, 1, std::max<std::size_t>(most, 1));
  completions_ = own(ibv().create_cq(context, requests + arrivals, &alarm_, channel_.get(), 0),
                     ibv().destroy_cq, "making a completion queue");

  const auto create = [&](std::uint32_t inlined) {
    ibv_qp_init_attr wanted{.qp_context = &alarm_,
                            .send_cq = completions_.get(),
                            .recv_cq = completions_.get(),
                            .cap = {static_cast<std::uint32_t>(requests),
                                    std::max<std::uint32_t>(arrivals, 1), 1, 1, inlined},
                            .qp_type = IBV_QPT_RC};
    ibv_qp* const pair = ibv().create_qp(port_->domain_.get(), &wanted);
    const std::size_t room = completions_->cqe - arrivals;  // both were rounded up, perhaps unalike
    limits_ = {std::min<std::size_t>(wanted.cap.max_send_wr, room), room, port_->port_.max_msg_sz};
    inline_ = inlined;
    return pair;
  };
  ibv_qp* const pair = create(kInline);
  pair_ = own(pair ? pair : create(0), ibv().destroy_qp, "making a queue pair");
  // Queue pair numbers are reused, and a packet for the last one may still be on its way.
  os::random_bytes(std::as_writable_bytes(std::span(&first_packet_, 1)));
  first_packet_ &= 0xffffff;
}

Address Connection::address() const {
  const ibv_port_attr& port = port_->port_;
  Address own{
      .number = pair_->qp_num,
      .first_packet = first_packet_,
      .lid = port.lid,
      .ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET,
      .mtu = static_cast<std::uint8_t>(port.active_mtu),
      .reads = static_cast<std::uint32_t>(std::min(port_->device_.max_qp_rd_atom, kMostReads))};
  std::ranges::copy(port_->gid_.raw, own.gid.begin());
  return own;
}

void Connection::connect(const Address& other, const KeepTrying& keep_trying) {
  const auto modify = [&](ibv_qp_attr attributes, int mask, const char* what) {
    mask |= IBV_QP_STATE;
    while (const int error = std::abs(ibv().modify_qp(pair_.get(), &attributes, mask))) {
      if (error != ETIMEDOUT || !keep_trying()) fail(what, error);
      std::this_thread::sleep_for(kBetweenAttempts);
    }
  };
  const Address own = address();
  if (own.ethernet != other.ethernet) throw Error("one port is InfiniBand and the other RoCE");
  modify({.qp_state = IBV_QPS_INIT,
          .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
          .port_num = port_->number_},
         IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT, "starting a queue pair");
  ibv_qp_attr receiving{.qp_state = IBV_QPS_RTR,
                        .path_mtu = static_cast<ibv_mtu>(std::min(own.mtu, other.mtu)),
                        .rq_psn = other.first_packet,
                        .dest_qp_num = other.number,
                        .ah_attr = {.dlid = other.lid, .port_num = port_->number_},
                        .max_dest_rd_atomic = static_cast<std::uint8_t>(own.reads),
                        .min_rnr_timer = 12};
  const bool same_subnet = std::equal(own.gid.begin(), own.gid.begin() + 8, other.gid.begin());
  if (own.ethernet || !same_subnet || port_->port_.flags & IBV_QPF_GRH_REQUIRED) {
    receiving.ah_attr.is_global = 1;
    receiving.ah_attr.grh = {.sgid_index = port_->gid_index_, .hop_limit = 255};
    std::ranges::copy(other.gid, receiving.ah_attr.grh.dgid.raw);
  }
  modify(receiving,
         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
             IBV_QP_MIN_RNR_TIMER,
         "finding a route to the other port");
  const int reads = std::min<int>(port_->device_.max_qp_init_rd_atom, other.reads);
  modify({.qp_state = IBV_QPS_RTS,
          .sq_psn = first_packet_,
          .max_rd_atomic = static_cast<std::uint8_t>(reads),
          .timeout = kTimeout,
          .retry_cnt = port_->device_.vendor_id == kSoftRoceVendor ? kFiniteRetries : kRetries,
          .rnr_retry = kFiniteRetries},
         IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
             IBV_QP_RNR_RETRY,
         "readying a queue pair");
}

ibv_send_wr Connection::request_for(const Work& work, ibv_sge& piece) const {
  piece = {reinterpret_cast<std::uintptr_t>(work.local.data()),
           static_cast<std::uint32_t>(work.local.size()), work.local_key};
  ibv_send_wr request{.wr_id = work.id, .sg_list = &piece, .num_sge = !work.local.empty()};
  request.opcode = work.kind == Work::Kind::kRead    ? IBV_WR_RDMA_READ
                   : work.kind == Work::Kind::kWrite ? IBV_WR_RDMA_WRITE
                                                     : IBV_WR_RDMA_WRITE_WITH_IMM;
  if (work.signalled) request.send_flags |= IBV_SEND_SIGNALED;
  if (work.kind != Work::Kind::kRead && request.num_sge && piece.length <= inline_) {
    request.send_flags |= IBV_SEND_INLINE;
  }
  request.imm_data = htonl(work.word);
  request.wr.rdma = {work.remote, work.remote_key};
  return request;
}

std::size_t Connection::post(std::span<const Work> chain) {
  std::size_t taken = 0;
  while (taken < chain.size() && !fault_) {
    ibv_send_wr requests[kBurst];
    ibv_sge pieces[kBurst];
    const std::size_t count = std::min(kBurst, chain.size() - taken);
    for (std::size_t i = 0; i < count; ++i) {
      requests[i] = request_for(chain[taken + i], pieces[i]);
      if (i > 0) requests[i - 1].next = &requests[i];
    }
    ibv_send_wr* refused = nullptr;
    if (const int error = ibv_post_send(pair_.get(), requests, &refused)) {
      if (std::abs(error) != ENOMEM || !refused) note("posting an RDMA request", error);
      return taken + (refused ? refused - requests : 0);
    }
    taken += count;
  }
  return taken;
}

void Connection::expect(std::size_t count) {
  while (count > 0 && !fault_) {
    ibv_recv_wr requests[kBurst];
    const std::size_t some = std::min(kBurst, count);
    for (std::size_t i = 0; i < some; ++i) {
      requests[i] = {.next = i + 1 < some ? &requests[i + 1] : nullptr};
    }
    ibv_recv_wr* refused = nullptr;
    if (const int error = ibv_post_recv(pair_.get(), requests, &refused)) {
      note("posting an RDMA receive", error);
    }
    count -= some;
  }
}

std::size_t Connection::poll(std::span<Completion> out) {
  // After an overrun, a completion no longer shows that all before it have succeeded.
  for (const Alarm* alarm : {&alarm_, &port_->alarm_}) {
    if (const auto event = alarm->event()) [[unlikely]] {
      note(fault_of(*event));
      if (event == IBV_EVENT_CQ_ERR) return 0;
    }
  }
  std::size_t filled = 0;
  for (int count = 1; count > 0 && filled == 0;) {
    ibv_wc found[kBurst];
    count = ibv_poll_cq(completions_.get(), std::min(kBurst, out.size()), found);
    if (count < 0) note("polling for RDMA completions", EIO);
    for (const ibv_wc& each : std::span(found, std::max(count, 0))) {
      if (each.status != IBV_WC_SUCCESS) {
        note(fault_of(each.status));
      } else if (each.opcode & IBV_WC_RECV) {
        out[filled++] = {true, ntohl(each.imm_data)};
      } else {
        out[filled++] = {false, each.wr_id};
      }
    }
  }
  return filled;
}

void Connection::watch(os::Poller& poller, std::uint64_t tag) {
  ibv_cq* queue;
  void* context;
  while (ibv().get_cq_event(channel_.get(), &queue, &context) == 0) ibv().ack_cq_events(queue, 1);
  if (const int error = ibv_req_notify_cq(completions_.get(), 0)) {
    note("asking for an RDMA event", error);
  }
  poller.watch(channel_fd_.fd(), os::Poller::kRead | os::Poller::kOnce, tag);
}

// What follows the first fault is only its consequence.
void Connection::note(Fault fault) {
  if (!fault_) fault_ = std::move(fault);
}

void Connection::note(const char* what, int error) {
  note({Fault::Kind::kOther, std::string(what) + " failed: " + std::strerror(std::abs(error))});
}

}  // namespace coterie::verbs
