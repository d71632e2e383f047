// The engine's fused update: unscale, clip, AdamW and, for bf16, the down-cast.

#include <algorithm>
#include <array>
#include <memory>

#include "absl/strings/str_format.h"
#include "core/base/status_macros.h"
#include "core/base/usable_memory.h"
#include "core/cpu/cpu_device.h"
#include "core/cuda/cuda_device.h"
#include "tools/cli/commands.h"
#include "tools/cli/profile.h"

namespace shardline::cli {
namespace {

absl::StatusOr<std::unique_ptr<Device>> MakeDevice(const OptimizerOptions& options) {
  if (options.gpu.has_value()) {
    SHARDLINE_ASSIGN_OR_RETURN(const CudaApi api, LoadCudaApi(options.driver));
    return CudaDevice::Create(api, *options.gpu);
  }
  if (20 * options.elements > UsableMemory() / 2) {
    return absl::InvalidArgumentError("--elements is too large for this machine's memory");
  }
  CpuDeviceOptions cpu;
  cpu.set_ranks_on_host(options.ranks);
  return MakeCpuDevice(cpu);
}

// The median of a few updates.
absl::StatusOr<double> Measure(Device& device, DType dtype, int64_t count) {
  Stream& stream = device.compute_stream();
  std::array<Buffer, 5> arrays;
  for (Buffer& array : arrays) {
    SHARDLINE_ASSIGN_OR_RETURN(array, device.Allocate(4 * count, "the optimizer's state"));
    device.kernels().Fill(stream, array.data(), 0x3c, array.size());  // About 0.01 in either type.
  }
  struct Scalars {
    int64_t steps = 0;
    StepState state;
  };
  const Scalars first;
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer scalars,
                             device.Allocate(sizeof(first), "a step's state"));
  device.kernels().Copy(stream, &first, scalars.data(), sizeof(first));
  const UpdateJob job = {.gradient = {arrays[0].data()},
                         .weight = {arrays[1].data(), dtype},
                         .master = dtype == DType::kFloat32 ? nullptr : arrays[2].as<float>(),
                         .first_moment = {arrays[3].data()},
                         .second_moment = {arrays[4].data()},
                         .steps = &scalars.as<Scalars>()->steps,
                         .count = count};
  SHARDLINE_RETURN_IF_ERROR(stream.Synchronize());
  std::array<double, 9> times = {};
  for (double& seconds : times) {
    const Stopwatch watch;
    device.kernels().Update(stream, {job}, &scalars.as<Scalars>()->state);
    SHARDLINE_RETURN_IF_ERROR(stream.Synchronize());
    seconds = watch.Seconds();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace

absl::StatusOr<Report> BenchOptimizer(const OptimizerOptions& options, const std::string& profile) {
  SHARDLINE_ASSIGN_OR_RETURN(Profile file, Profile::Open(profile, options.gpu.has_value()));
  SHARDLINE_ASSIGN_OR_RETURN(const std::unique_ptr<Device> device, MakeDevice(options));
  Report report = {{{"elements", options.elements}, {"rows", Json::array()}}};
  report.text = absl::StrFormat("%-8s %10s %14s %8s\n", "AdamW", "time (ms)", "elements/s", "GB/s");
  Json fields;
  Progress progress("measuring");
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    SHARDLINE_ASSIGN_OR_RETURN(const double seconds, Measure(*device, dtype, options.elements));
    const bool wide = dtype == DType::kFloat32;
    const double speed = static_cast<double>(options.elements) / seconds;
    // The gradient is read. The weight, the moments and a master are read and written.
    const double rate = speed * (wide ? 28 : 32);
    const char* name = wide ? "fp32" : "bf16";
    report.facts["rows"].push_back(
        {{"dtype", name}, {"seconds", seconds}, {"bytes_per_second", rate}});
    absl::StrAppendFormat(&report.text, "%-8s %10.2f %14.3g %8.1f\n", name, seconds * 1e3, speed,
                          rate / 1e9);
    if (wide && device->is_host()) fields["host_memory_rate"] = rate;
    if (wide && device->is_host() == file.on_host()) fields["memory_rate"] = rate;
    progress.Show(wide ? 1 : 2, 2);
  }
  SHARDLINE_RETURN_IF_ERROR(file.Update(fields, report));
  return report;
}

}  // namespace shardline::cli
