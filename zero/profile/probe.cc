#include "zero/profile/probe.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "comm/collective/exchange.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "zero/profile/timeline.h"

namespace shardline {
namespace {

constexpr int64_t kMostBytes = 64 * kMiB;
constexpr int64_t kSmallBytes = 64;

// The fastest of some runs, after one that warms up.
template <typename Queue>
absl::StatusOr<double> Time(Stream& stream, const Queue& queue, int runs = 2) {
  double fastest = std::numeric_limits<double>::infinity();
  for (int run = 0; run <= runs; ++run) {
    const double begin = NowSeconds();
    queue();
    SHARDLINE_RETURN_IF_ERROR(stream.Synchronize());
    if (run > 0) fastest = std::min(fastest, std::max(NowSeconds() - begin, 1e-9));
  }
  return fastest;
}

// This rank's own figures. `buffer` is free for the stream to use.
absl::StatusOr<Link> TimeLink(Communicator& ranks, Stream& stream, const Buffer& buffer) {
  const auto time = [&](int64_t bytes, int runs) {
    const auto gather = [&] {
      ranks.Launch(stream, {.kind = Collective::Kind::kAllGather,
                            .label = "the measuring of the link",
                            .send = buffer.data() + ranks.rank() * bytes,
                            .receive = buffer.data(),
                            .bytes = bytes});
    };
    return Time(stream, gather, runs);
  };
  const int64_t bytes = buffer.size() / ranks.size() / kSmallBytes * kSmallBytes;
  SHARDLINE_ASSIGN_OR_RETURN(const double small, time(kSmallBytes, /*runs=*/6));
  SHARDLINE_ASSIGN_OR_RETURN(const double large, time(bytes, /*runs=*/2));
  Link link;
  link.set_latency_seconds(small);
  link.set_rate(static_cast<double>(bytes * (ranks.size() - 1)) /
                std::max(large - small, large / 2));
  return link;
}

absl::Status MeasureTier(const Context& context, Mover& mover, const Location& sample,
                         const Buffer& buffer, Machine& machine) {
  if (!sample || sample.tier == Tier::DEVICE || sample.bytes == 0) return absl::OkStatus();
  const int64_t block = context.sizes.block_bytes();
  const int64_t bytes =
      sample.bytes <= buffer.size() ? sample.bytes : buffer.size() / block * block;
  SHARDLINE_ASSIGN_OR_RETURN(const double seconds, Time(context.compute, [&] {
                               mover.Load(context.compute, sample.Slice(0, bytes), buffer.data());
                             }));
  const double rate = static_cast<double>(bytes) / seconds;
  sample.tier == Tier::DISK ? machine.set_disk_rate(rate) : machine.set_host_link_rate(rate);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<double>> LeastOfAllRanks(Channel& control, std::vector<double> own) {
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<double> all,
                             Exchange<double>(control, "the machine's figures", own));
  for (size_t i = 0; i < all.size(); ++i)
    own[i % own.size()] = std::min(own[i % own.size()], all[i]);
  return own;
}

absl::Status AgreeOnSlowest(Channel& control, Machine& machine) {
  SHARDLINE_ASSIGN_OR_RETURN(
      const std::vector<double> least,
      LeastOfAllRanks(control,
                      {machine.memory_rate(), machine.host_link_rate(), machine.disk_rate()}));
  machine.set_memory_rate(least[0]);
  machine.set_host_link_rate(least[1]);
  machine.set_disk_rate(least[2]);
  if (machine.on_host()) machine.set_host_memory_rate(least[0]);
  return absl::OkStatus();
}

// A domain's groups are equally large on all ranks, so all measure the same ones.
absl::Status MeasureLinks(const Context& context, Machine& machine) {
  const auto measure = [&](Communicator* ranks, Stream& stream, Link* link) -> absl::Status {
    if (ranks == nullptr || ranks->size() == 1) return absl::OkStatus();
    SHARDLINE_ASSIGN_OR_RETURN(
        *link, MeasureLink(context.layout, context.device, context.group, *ranks, stream));
    return absl::OkStatus();
  };
  const Subgroups& subgroups = context.subgroups;
  for (int domain = 0; domain < std::ssize(context.layout.domains()); ++domain) {
    Machine::Links& links = *machine.add_domains();
    SHARDLINE_RETURN_IF_ERROR(
        measure(context.shard_group(domain).gather.get(), context.gather, links.mutable_gather()));
    SHARDLINE_RETURN_IF_ERROR(measure(subgroups.replicas[domain].reduce.get(), context.replicate,
                                      links.mutable_replicas()));
  }
  Machine::Links& first = *machine.mutable_domains(0);
  if (first.gather().rate() > 0) {
    machine.set_link_rate(first.gather().rate());
    machine.set_link_latency_seconds(first.gather().latency_seconds());
  }
  return measure(subgroups.secondary.gather.get(), context.gather, first.mutable_secondary());
}

}  // namespace

Machine AssumedMachine(bool on_host) {
  Machine machine;
  machine.set_on_host(on_host);
  machine.set_host_memory_rate(2e10);
  machine.set_memory_rate(on_host ? 2e10 : 1.5e12);
  machine.set_link_rate(on_host ? 1e9 : 5e10);
  machine.set_link_latency_seconds(5e-5);
  machine.set_host_link_rate(2e10);
  machine.set_disk_rate(1e9);
  return machine;
}

// The buffer is no larger than a gradient, which training needs room for anyway.
absl::StatusOr<Link> MeasureLink(const Layout& layout, Device& device, Group& group,
                                 Communicator& ranks, Stream& stream) {
  int64_t largest = 0;
  for (const ParamId id : layout.ids()) largest = std::max(largest, layout.WholeBytes(id));
  const int64_t bytes = std::max(std::min(largest, 2 * PreferredBucketBytes(device.is_host())),
                                 kSmallBytes * layout.world_size());
  const absl::StatusOr<Buffer> buffer = device.Allocate(bytes, "the measuring of the link");
  if (!buffer.ok()) return group.fail(buffer.status());
  device.kernels().Fill(device.compute_stream(), buffer->data(), 0, bytes);
  stream.WaitFor(device.compute_stream());
  absl::StatusOr<Link> link = TimeLink(ranks, stream, *buffer);
  device.compute_stream().WaitFor(stream);
  SHARDLINE_RETURN_IF_ERROR(link.status());
  SHARDLINE_ASSIGN_OR_RETURN(
      const std::vector<double> least,
      LeastOfAllRanks(*group.control, {link->rate(), -link->latency_seconds()}));
  link->set_rate(least[0]);
  link->set_latency_seconds(-least[1]);
  return link;
}

// One thing runs at a time, and the host waits for each, so no measurement disturbs another:
// 1. Time a small and a large all-gather in each kind of group, for its latency and rate.
// 2. Time a copy within the device's memory.
// 3. Time a load from each tier that has a sample. The others keep their assumed rates.
// 4. Take the worst of each figure over the ranks. Each rank plans by itself, and the plans must be
//    equal.
absl::StatusOr<Machine> MeasureMachine(const Context& context, const TierSamples& samples) {
  const Layout& layout = context.layout;
  Machine machine = AssumedMachine(context.device.is_host());
  SHARDLINE_RETURN_IF_ERROR(MeasureLinks(context, machine));
  int64_t largest = 0;
  for (const ParamId id : layout.ids()) largest = std::max(largest, layout.WholeBytes(id));
  const int64_t bytes = std::max(std::min(largest, kMostBytes), context.sizes.block_bytes());
  SHARDLINE_ASSIGN_OR_RETURN(
      const Buffer buffer,
      context.ledger.Allocate(MemoryCategory::kCopies, bytes, "the machine's probe"));
  context.kernels.Fill(context.compute, buffer.data(), 0, bytes);

  const auto copy = [&] {
    context.kernels.Copy(context.compute, buffer.data(), buffer.data() + bytes / 2, bytes / 2);
  };
  SHARDLINE_ASSIGN_OR_RETURN(const double seconds, Time(context.compute, copy));
  machine.set_memory_rate(static_cast<double>(bytes) / seconds);
  Tiers& tiers = context.tiers;
  SHARDLINE_RETURN_IF_ERROR(
      MeasureTier(context, *tiers.weights().mover, samples.weights, buffer, machine));
  SHARDLINE_RETURN_IF_ERROR(
      MeasureTier(context, *tiers.state().mover, samples.state, buffer, machine));
  SHARDLINE_RETURN_IF_ERROR(AgreeOnSlowest(*context.group.control, machine));
  return machine;
}

}  // namespace shardline
