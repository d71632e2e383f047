// Sequential writes and reads of a nameless file, in the terms of fio.

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "absl/strings/str_format.h"
#include "aio/io.h"
#include "aio/pinned_memory.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "tools/cli/commands.h"
#include "tools/cli/profile.h"

namespace shardline::cli {
namespace {

// The file is this much memory, over and over.
constexpr int64_t kWindowBytes = 256 * kMiB;

struct Trial {
  int64_t block;
  int depth;
  int workers;
  double write_seconds = 0;
  double read_seconds = 0;

  double seconds() const { return write_seconds + read_seconds; }
};

absl::StatusOr<double> Pass(Io& io, decltype(&Io::Read) way, const std::shared_ptr<File>& file,
                            const Buffer& window, int64_t bytes) {
  const Stopwatch watch;
  for (int64_t offset = 0; offset < bytes; offset += window.size()) {
    const Buffer part = window.Slice(0, std::min(window.size(), bytes - offset));
    SHARDLINE_RETURN_IF_ERROR((io.*way)(file, offset, part)->Synchronize());
  }
  if (way == &Io::Write) SHARDLINE_RETURN_IF_ERROR(io.Sync(file)->Synchronize());
  return watch.Seconds();
}

absl::Status Measure(const std::shared_ptr<File>& file, int64_t bytes, Trial& trial) {
  IoOptions options;
  options.set_block_size(trial.block);
  options.set_queue_depth(trial.depth);
  options.set_intra_op_parallelism(trial.workers);
  SHARDLINE_ASSIGN_OR_RETURN(const std::shared_ptr<Io> io, Io::Create(options));
  SHARDLINE_ASSIGN_OR_RETURN(
      const Buffer window,
      AllocateRegistered(io, nullptr, std::min(bytes, kWindowBytes), "the data"));
  // Random, since some drives compress.
  const std::span words(window.as<uint64_t>(), window.size() / 8);
  std::mt19937_64 source(trial.block + trial.depth + trial.workers);
  std::ranges::generate(words, source);  // It takes a copy of the source.
  SHARDLINE_ASSIGN_OR_RETURN(trial.write_seconds, Pass(*io, &Io::Write, file, window, bytes));
  std::ranges::fill(words, 0);
  SHARDLINE_ASSIGN_OR_RETURN(trial.read_seconds, Pass(*io, &Io::Read, file, window, bytes));
  for (const uint64_t word : words) {
    if (word != source()) return absl::DataLossError(file->name() + " gave back other bytes");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Report> BenchAio(const AioOptions& options, const std::string& profile) {
  SHARDLINE_ASSIGN_OR_RETURN(Profile output, Profile::Open(profile, /*on_gpu=*/false));
  if (!std::filesystem::is_directory(options.directory)) {
    return absl::InvalidArgumentError("'" + options.directory + "' is no directory");
  }
  const int64_t bytes = options.bytes / kMiB * kMiB;
  SHARDLINE_ASSIGN_OR_RETURN(const auto io, Io::Create({}));
  SHARDLINE_ASSIGN_OR_RETURN(const auto file, io->CreateNameless(options.directory, "a trial"));
  SHARDLINE_RETURN_IF_ERROR(file->Reserve(0, bytes));
  std::vector<Trial> trials;
  for (const int64_t block : {kMiB / 4, kMiB, 4 * kMiB}) {
    for (const int depth : {8, 32}) {
      for (const int workers : {1, 2}) trials.push_back({block, depth, workers});
    }
  }
  Trial first = trials.front();  // The first write of a block is slower, and is not counted.
  SHARDLINE_RETURN_IF_ERROR(Measure(file, bytes, first));

  Report report = {{{"size", bytes}, {"direct", file->is_direct()}, {"rows", Json::array()}}};
  report.text = absl::StrFormat("%-6s %7s %8s %8s %11s %9s\n", "rw", "bs", "iodepth", "numjobs",
                                "BW (MiB/s)", "IOPS");
  Progress progress("measuring");
  double done = 0;
  for (Trial& trial : trials) {
    SHARDLINE_RETURN_IF_ERROR(Measure(file, bytes, trial));
    for (const auto& [name, seconds] :
         {std::pair("write", trial.write_seconds), std::pair("read", trial.read_seconds)}) {
      const double rate = static_cast<double>(bytes) / seconds;
      const double iops = static_cast<double>(CeilDiv(bytes, trial.block)) / seconds;
      report.facts["rows"].push_back({{"rw", name},
                                      {"bs", trial.block},
                                      {"iodepth", trial.depth},
                                      {"numjobs", trial.workers},
                                      {"bw_bytes", rate},
                                      {"iops", iops}});
      absl::StrAppendFormat(&report.text, "%-6s %6dk %8d %8d %11.0f %9.0f\n", name,
                            trial.block / 1024, trial.depth, trial.workers, rate / kMiB, iops);
    }
    progress.Show(++done, static_cast<double>(trials.size()));
  }
  report.facts["notices"] = io->TakeNotices();
  for (const std::string notice : report.facts["notices"]) report.text += notice + "\n";

  const Trial& best = *std::ranges::min_element(trials, {}, &Trial::seconds);
  const Json fields = {{"disk_rate", 2 * static_cast<double>(bytes) / best.seconds()},
                       {"aio",
                        {{"block_size", best.block},
                         {"queue_depth", best.depth},
                         {"intra_op_parallelism", best.workers}}}};
  SHARDLINE_RETURN_IF_ERROR(output.Update(fields, report));
  report.text += "Copy its section \"aio\" into your config.\n";
  return report;
}

}  // namespace shardline::cli
