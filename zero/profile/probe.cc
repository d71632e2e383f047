#include "zero/profile/probe.h"

#include <algorithm>
#include <array>
#include <vector>

#include "comm/collective/exchange.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "zero/profile/timeline.h"

namespace shardline {
namespace {

constexpr int64_t kMostBytes = 64 * kMiB;
constexpr int64_t kSmallBytes = 64;

// The faster of two runs, after one that warms up.
template <typename Queue>
absl::StatusOr<double> Time(Stream& stream, const Queue& queue) {
  std::array<double, 3> seconds = {};
  for (double& run : seconds) {
    const double begin = NowSeconds();
    queue();
    SHARDLINE_RETURN_IF_ERROR(stream.Synchronize());
    run = std::max(NowSeconds() - begin, 1e-9);
  }
  return std::min(seconds[1], seconds[2]);
}

absl::Status MeasureLink(const Context& context, const Buffer& buffer, Machine& machine) {
  const int ranks = context.layout.world_size();
  const auto time = [&](int64_t bytes) {
    return Time(context.gather, [&] {
      context.group.gather->Launch(context.gather,
                                   {.kind = Collective::Kind::kAllGather,
                                    .label = "the measuring of the link",
                                    .send = buffer.data() + context.layout.rank() * bytes,
                                    .receive = buffer.data(),
                                    .bytes = bytes});
    });
  };
  const int64_t total = std::min(buffer.size(), 2 * PreferredBucketBytes(machine.on_host()));
  const int64_t bytes = std::max<int64_t>(total / ranks / kSmallBytes, 1) * kSmallBytes;
  SHARDLINE_ASSIGN_OR_RETURN(const double small, time(kSmallBytes));
  SHARDLINE_ASSIGN_OR_RETURN(const double large, time(bytes));
  machine.set_link_latency_seconds(small);
  machine.set_link_rate(static_cast<double>(bytes * (ranks - 1)) /
                        std::max(large - small, large / 2));
  return absl::OkStatus();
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

absl::Status AgreeOnSlowest(Channel& control, Machine& machine) {
  const std::array own = {machine.memory_rate(), machine.link_rate(),
                          -machine.link_latency_seconds(), machine.host_link_rate(),
                          machine.disk_rate()};
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<double> all,
                             Exchange<double>(control, "the machine's figures", own));
  auto least = own;
  for (size_t i = 0; i < all.size(); ++i) {
    least[i % own.size()] = std::min(least[i % own.size()], all[i]);
  }
  machine.set_memory_rate(least[0]);
  machine.set_link_rate(least[1]);
  machine.set_link_latency_seconds(-least[2]);
  machine.set_host_link_rate(least[3]);
  machine.set_disk_rate(least[4]);
  if (machine.on_host()) machine.set_host_memory_rate(least[0]);
  return absl::OkStatus();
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

// One thing runs at a time, and the host waits for each, so no measurement disturbs another:
// 1. Time a copy within the device's memory.
// 2. Time a small and a large all-gather, for the latency and the rate. They run on the gather
//    stream, which takes the buffer over from the compute stream and hands it back.
// 3. Time a load from each tier that has a sample. The others keep their assumed rates.
// 4. Take the worst of each figure over the ranks. Each rank plans by itself, and the plans must be
//    equal.
absl::StatusOr<Machine> MeasureMachine(const Context& context, const TierSamples& samples) {
  const Layout& layout = context.layout;
  int64_t largest = 0;
  for (const ParamId id : layout.ids()) largest = std::max(largest, layout.WholeBytes(id));
  const int64_t bytes = std::max({std::min(largest, kMostBytes), context.sizes.block_bytes(),
                                  kSmallBytes * layout.world_size()});
  SHARDLINE_ASSIGN_OR_RETURN(
      const Buffer buffer,
      context.ledger.Allocate(MemoryCategory::kCopies, bytes, "the machine's probe"));
  context.kernels.Fill(context.compute, buffer.data(), 0, bytes);

  Machine machine = AssumedMachine(context.device.is_host());
  const auto copy = [&] {
    context.kernels.Copy(context.compute, buffer.data(), buffer.data() + bytes / 2, bytes / 2);
  };
  SHARDLINE_ASSIGN_OR_RETURN(const double seconds, Time(context.compute, copy));
  machine.set_memory_rate(static_cast<double>(bytes) / seconds);
  if (layout.world_size() > 1) {
    context.gather.WaitFor(context.compute);
    const absl::Status status = MeasureLink(context, buffer, machine);
    context.compute.WaitFor(context.gather);
    SHARDLINE_RETURN_IF_ERROR(status);
  }
  Tiers& tiers = context.tiers;
  SHARDLINE_RETURN_IF_ERROR(
      MeasureTier(context, *tiers.weights().mover, samples.weights, buffer, machine));
  SHARDLINE_RETURN_IF_ERROR(
      MeasureTier(context, *tiers.state().mover, samples.state, buffer, machine));
  SHARDLINE_RETURN_IF_ERROR(AgreeOnSlowest(*context.group.control, machine));
  return machine;
}

}  // namespace shardline
