#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "aio/io.h"
#include "comm/hosts/host_channels.h"
#include "comm/nccl/nccl_group.h"
#include "comm/start/rendezvous.h"
#include "core/base/cpu_count.h"
#include "core/base/shared_library.h"
#include "core/base/status_macros.h"
#include "core/base/usable_memory.h"
#include "core/cpu/vector_ops.h"
#include "core/cuda/cuda_device.h"
#include "core/device/host_memory.h"
#include "tools/cli/commands.h"
#include "zero/layout/format_bytes.h"

namespace shardline::cli {
namespace {

// What was found, or why it does not work.
using Finding = absl::StatusOr<std::string>;

constexpr int64_t kTrialBytes = 64 * kMiB;

Finding TryVectors() {
  const VectorOps best = SupportedVectorOps().front();
  std::vector<float> values(1000, 3);
  best.convert({{values.data()}, {values.data()}, std::ssize(values), 2});
  if (std::ranges::count(values, 6) != std::ssize(values)) {
    return absl::InternalError(absl::StrCat(best.instruction_set, " gives wrong results"));
  }
  return absl::StrCat(best.instruction_set, ", on ", UsableCpus(), " processor(s) with ",
                      FormatBytes(UsableMemory()));
}

absl::StatusOr<HostChannels> OpenLoneRank() {
  ConnectionOptions options;
  options.set_name(RandomName());
  options.set_size(1);
  options.set_timeout_s(60);
  SHARDLINE_ASSIGN_OR_RETURN(const auto connection, Connection::Create(options));
  return OpenHostChannels(connection);
}

Finding TrySharedMemory() {
  SHARDLINE_ASSIGN_OR_RETURN(const HostChannels channels, OpenLoneRank());
  SHARDLINE_RETURN_IF_ERROR(channels.shared_memory->Allocate(kTrialBytes, "a trial").status());
  return "nameless segments work, and only memory limits them";
}

Finding TryDevShm() {
  std::error_code error;
  const auto bytes = static_cast<int64_t>(std::filesystem::space("/dev/shm", error).available);
  if (error) return absl::NotFoundError(error.message());
  if (bytes < 1024 * kMiB)
    return absl::ResourceExhaustedError("only " + FormatBytes(bytes) + " free");
  return FormatBytes(bytes) + " free";
}

Finding TryLocking() {
  rlimit limit = {};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  const std::string text =
      "the limit is " +
      (limit.rlim_cur == RLIM_INFINITY ? "off" : FormatBytes(static_cast<int64_t>(limit.rlim_cur)));
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer memory, MapZeros(kTrialBytes, "a trial"));
  if (mlock(memory.data(), kTrialBytes) != 0) return absl::ResourceExhaustedError(text);
  return absl::StrCat(FormatBytes(kTrialBytes), " can be locked; ", text,
                      limit.rlim_cur < kTrialBytes ? ", which does not bind this process" : "");
}

// Writes a file and reads it back.
Finding TryDisk(const std::string& directory, IoOptions::Backend backend, bool needs_direct) {
  if (std::error_code error; !std::filesystem::is_directory(directory, error)) {
    return absl::NotFoundError(absl::StrCat("'", directory, "' is no directory"));
  }
  IoOptions options;
  options.set_backend(backend);
  options.set_timeout_s(60);
  SHARDLINE_ASSIGN_OR_RETURN(const auto io, Io::Create(options));
  SHARDLINE_ASSIGN_OR_RETURN(const auto file, io->CreateNameless(directory, "a trial"));
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer out, MapZeros(kMiB, "a trial"));
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer back, MapZeros(kMiB, "a trial"));
  std::iota(out.as<int32_t>(), out.as<int32_t>() + kMiB / 4, 1);
  SHARDLINE_RETURN_IF_ERROR(io->Write(file, 0, out)->Synchronize());
  SHARDLINE_RETURN_IF_ERROR(io->Read(file, 0, back)->Synchronize());
  if (!std::equal(out.data(), out.data() + kMiB, back.data())) {
    return absl::DataLossError(file->name() + " gave back other bytes");
  }
  if (needs_direct && !file->is_direct()) {
    return absl::UnavailableError(absl::StrJoin(io->TakeNotices(), " "));
  }
  return absl::StrCat("works in '", directory, "'");
}

// Runs a kernel, and with `group` a collective, on the GPU.
absl::Status Compute(CudaDevice& device, Group* group) {
  Stream& stream = device.compute_stream();
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer memory, device.Allocate(sizeof(float), "a trial"));
  float value = 3;
  device.kernels().Copy(stream, &value, memory.data(), sizeof(value));
  device.kernels().Convert(stream, {{{memory.data()}, {memory.data()}, 1, 2}});
  if (group != nullptr) {
    group->reduce->Launch(stream, {.kind = Collective::Kind::kAllReduce,
                                   .label = "a trial",
                                   .receive = memory.data(),
                                   .bytes = sizeof(value)});
  }
  device.kernels().Copy(stream, memory.data(), &value, sizeof(value));
  SHARDLINE_RETURN_IF_ERROR(stream.Synchronize());
  return value == 6 ? absl::OkStatus() : absl::InternalError("the GPU gives a wrong result");
}

Finding TryGpus(const DoctorOptions& options) {
  SHARDLINE_ASSIGN_OR_RETURN(const CudaApi api, LoadCudaApi(options.driver));
  int count = 1;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    SHARDLINE_ASSIGN_OR_RETURN(const auto device, CudaDevice::Create(api, ordinal));
    SHARDLINE_RETURN_IF_ERROR(Compute(*device, nullptr));
    SHARDLINE_RETURN_IF_ERROR(api.Check(api.cuDeviceGetCount(&count), "count the GPUs"));
  }
  return absl::StrCat("the kernels run on ", count, " GPU(s)");
}

Finding TryNccl(const DoctorOptions& options) {
  SHARDLINE_RETURN_IF_ERROR(SharedLibrary::Open(options.nccl).status());
  SHARDLINE_ASSIGN_OR_RETURN(const NcclApi nccl, FindNcclApi(options.nccl));
  SHARDLINE_ASSIGN_OR_RETURN(const CudaApi api, LoadCudaApi(options.driver));
  SHARDLINE_ASSIGN_OR_RETURN(const auto device, CudaDevice::Create(api, 0));
  SHARDLINE_ASSIGN_OR_RETURN(HostChannels channels, OpenLoneRank());
  NcclOptions settings;
  settings.set_timeout_s(60);
  SHARDLINE_ASSIGN_OR_RETURN(Group group,
                             ConnectNcclGroup(settings, nccl, *device, std::move(channels)));
  SHARDLINE_RETURN_IF_ERROR(Compute(*device, &group));
  int version = 0;
  nccl.ncclGetVersion(&version);
  return absl::StrFormat("%d.%d.%d works on one rank", version / 10000, version / 100 % 100,
                         version % 100);
}

struct Check {
  const char* name;
  Finding finding;
  const char* remedy;
  bool needed = false;
};

}  // namespace

Report Doctor(const DoctorOptions& options) {
  const std::vector<Check> checks = {
      {"vector instructions", TryVectors(), "the processor is faulty; use another machine", true},
      {"shared memory", TrySharedMemory(),
       "allow memfd_create in the sandbox, and lift the limits of `ulimit -f` and `ulimit -v`",
       true},
      {"/dev/shm", TryDevShm(),
       "only NCCL and DataLoader workers need it; give a container --shm-size=1g or more"},
      {"locked memory", TryLocking(),
       "disk I/O costs a little more without it; use `ulimit -l unlimited`, or give a container "
       "--ulimit memlock=-1"},
      {"disk", TryDisk(options.directory, IoOptions::THREADS, false),
       "name the directory that you offload or save to with --directory", true},
      {"io_uring", TryDisk(options.directory, IoOptions::URING, false),
       "threads take its place; for less processor time, set kernel.io_uring_disabled to 0 and "
       "allow it in the container's seccomp profile"},
      {"O_DIRECT", TryDisk(options.directory, IoOptions::THREADS, true),
       "offload would fill the page cache; put nvme_path on a local ext4 or XFS disk"},
      {"GPU", TryGpus(options),
       "training runs on the CPU; a GPU needs NVIDIA's driver for CUDA 12 or later, and a "
       "container needs --gpus all"},
      {"NCCL", TryNccl(options),
       "only jobs with several GPUs need it; it takes the GPU's driver, and torch's CUDA build or "
       "a library named with --nccl"},
  };
  Report report = {Json::object()};
  for (const auto& [name, finding, remedy, needed] : checks) {
    const std::string detail = finding.value_or(std::string(finding.status().message()));
    report.facts[name] = {{"ok", finding.ok()}, {"needed", needed}, {"detail", detail}};
    const char* verdict = finding.ok() ? "ok" : needed ? "FAILED" : "missing";
    absl::StrAppendFormat(&report.text, "%-8s%-21s%s\n", verdict, name, detail);
    if (finding.ok()) continue;
    report.facts[name]["remedy"] = remedy;
    absl::StrAppendFormat(&report.text, "%-29s-> %s\n", "", remedy);
    if (needed) report.exit_code = 1;
  }
  return report;
}

}  // namespace shardline::cli
