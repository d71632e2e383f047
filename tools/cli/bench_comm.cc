// Collectives through this host's shared memory, in the terms of nccl-tests.

#include <algorithm>
#include <array>
#include <span>
#include <thread>
#include <vector>

#include "absl/strings/str_format.h"
#include "comm/hosts/checked_channel.h"
#include "comm/start/rendezvous.h"
#include "core/base/status_macros.h"
#include "core/base/usable_memory.h"
#include "core/device/host_memory.h"
#include "tools/cli/commands.h"
#include "tools/cli/profile.h"

namespace shardline::cli {
namespace {

using Kind = Collective::Kind;

struct Operation {
  const char* name;
  Kind kind;
};

constexpr auto kOperations = std::to_array<Operation>({{"all_reduce", Kind::kAllReduce},
                                                       {"all_gather", Kind::kAllGather},
                                                       {"reduce_scatter", Kind::kReduceScatter}});

struct Row {
  Operation operation;
  int64_t bytes;  // Of the whole tensor.
  double seconds = 0;
  int64_t wrong = 0;
};

absl::Status Measure(Channel& channel, const Buffer& send, const Buffer& receive, Row& row) {
  const int ranks = channel.size();
  const Kind kind = row.operation.kind;
  const Collective call = {.kind = kind,
                           .send = kind == Kind::kAllReduce ? nullptr : send.data(),
                           .receive = receive.data(),
                           .bytes = kind == Kind::kAllReduce ? row.bytes : row.bytes / ranks,
                           .op = kind == Kind::kAllGather ? ReduceOp::kSum : ReduceOp::kAverage,
                           .scalar = Scalar::kFloat32};
  for (const Buffer* buffer : {&send, &receive}) {
    std::fill_n(buffer->as<float>(), row.bytes / 4, static_cast<float>(channel.rank()));
  }
  SHARDLINE_RETURN_IF_ERROR(channel.Run(call));
  for (int64_t i = 0; i < call.receive_bytes(ranks) / 4; ++i) {
    const int64_t twice = kind == Kind::kAllGather ? 2 * (4 * i / call.bytes) : ranks - 1;
    row.wrong += std::abs(2 * receive.as<float>()[i] - static_cast<float>(twice)) > 1e-3;
  }
  SHARDLINE_RETURN_IF_ERROR(channel.Run(
      {.kind = Kind::kAllReduce, .receive = &row.wrong, .bytes = 8, .scalar = Scalar::kInt64}));

  std::vector<double> times(std::clamp<int64_t>(256 * kMiB / row.bytes, 5, 500));
  for (double& seconds : times) {
    const Stopwatch watch;
    SHARDLINE_RETURN_IF_ERROR(channel.Run(call));
    seconds = watch.Seconds();
  }
  std::ranges::sort(times);
  row.seconds = times[times.size() / 2];
  return absl::OkStatus();
}

absl::Status RunRank(const ConnectionOptions& options, std::span<Row> rows) {
  SHARDLINE_ASSIGN_OR_RETURN(const auto connection, Connection::Create(options));
  SHARDLINE_ASSIGN_OR_RETURN(const auto channel, OpenChannel(connection, kControlLane));
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer send, MapZeros(rows.back().bytes, "the input"));
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer receive, MapZeros(rows.back().bytes, "the output"));
  Progress progress("measuring");
  double done = 0;
  for (Row& row : rows) {
    SHARDLINE_RETURN_IF_ERROR(Measure(*channel, send, receive, row));
    if (options.rank() == 0) progress.Show(++done, static_cast<double>(rows.size()));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Row>> RunRanks(int ranks, const std::vector<Row>& plan) {
  ConnectionOptions common;
  common.set_name(RandomName());
  common.set_size(ranks);
  common.set_timeout_s(60);
  std::vector<std::vector<Row>> rows(ranks, plan);
  std::vector<absl::Status> results(ranks);
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      common.set_rank(rank);
      threads.emplace_back([&, common, rank] { results[rank] = RunRank(common, rows[rank]); });
    }
  }
  for (const absl::Status& result : results) SHARDLINE_RETURN_IF_ERROR(result);
  return rows[0];
}

}  // namespace

absl::StatusOr<Report> BenchComm(const CommOptions& options, const std::string& profile) {
  SHARDLINE_ASSIGN_OR_RETURN(Profile file, Profile::Open(profile, /*on_gpu=*/false));
  if (!file.on_host()) {
    return absl::InvalidArgumentError("the profile is a GPU's, and this measures ranks on the CPU");
  }
  if (2 * options.max_bytes * options.ranks > UsableMemory() / 2) {
    return absl::InvalidArgumentError("--max-bytes is too large for this machine's memory");
  }
  const int64_t unit = int64_t{4} * options.ranks;
  std::vector<Row> plan;
  for (const Operation& operation : kOperations) {
    for (int64_t bytes = 1024; bytes < 4 * options.max_bytes; bytes *= 4) {
      plan.push_back({operation, std::min(bytes, options.max_bytes) / unit * unit});
    }
  }
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<Row> rows, RunRanks(options.ranks, plan));

  Report report = {{{"ranks", options.ranks}, {"rows", Json::array()}}};
  report.text = absl::StrFormat("%-15s %12s %11s %13s %13s %7s\n", "float32", "size (B)",
                                "time (us)", "algbw (GB/s)", "busbw (GB/s)", "#wrong");
  Json fields;
  for (const auto& [operation, bytes, seconds, wrong] : rows) {
    const double rate = static_cast<double>(bytes) / seconds;
    const int passes = operation.kind == Kind::kAllReduce ? 2 : 1;
    const double bus = rate * passes * (options.ranks - 1) / options.ranks;
    report.facts["rows"].push_back({{"operation", operation.name},
                                    {"size", bytes},
                                    {"time_us", seconds * 1e6},
                                    {"algbw", rate / 1e9},
                                    {"busbw", bus / 1e9},
                                    {"wrong", wrong}});
    absl::StrAppendFormat(&report.text, "%-15s %12d %11.1f %13.2f %13.2f %7d\n", operation.name,
                          bytes, seconds * 1e6, rate / 1e9, bus / 1e9, wrong);
    if (wrong != 0) report.exit_code = 1;
    if (operation.kind != Kind::kAllGather) continue;
    fields.emplace("link_latency_seconds", seconds);  // The first size's, and the last one's.
    fields["link_rate"] = bus;
  }
  if (report.exit_code == 0) SHARDLINE_RETURN_IF_ERROR(file.Update(fields, report));
  return report;
}

}  // namespace shardline::cli
