#include "sdk/engine_start.h"

#include <array>
#include <cmath>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "comm/collective/exchange.h"
#include "comm/health/lockstep.h"
#include "comm/hosts/host_channels.h"
#include "comm/nccl/nccl_group.h"
#include "core/base/fingerprint.h"
#include "core/base/shared_library.h"
#include "core/base/status_macros.h"
#include "core/cpu/cpu_device.h"
#include "core/device/host_memory.h"
#include "sdk/border.h"
#include "sdk/connect.h"
#include "sdk/io_options.h"

namespace shardline::sdk {
namespace {

// In the order of the SDK's enumerations.
constexpr std::array kTypes = {ParamSpec::FLOAT32, ParamSpec::BFLOAT16, ParamSpec::FLOAT16};
constexpr std::array kTiers = {Tier::DEVICE, Tier::HOST, Tier::DISK};
constexpr int64_t kMostElements = int64_t{1} << 40;

class CallersAllocator final : public Allocator {
 public:
  explicit CallersAllocator(const Gpu& gpu) : allocate_(gpu.allocate) {}

  absl::StatusOr<shardline::Buffer> Allocate(int64_t bytes, std::string_view /*purpose*/) override {
    SHARDLINE_ASSIGN_OR_RETURN(Buffer given,
                               Caught([&] { return In(allocate_(std::max<int64_t>(bytes, 1))); }));
    if (given.bytes < bytes || std::bit_cast<uintptr_t>(given.data) % 64 != 0) {
      return absl::InternalError("Gpu::allocate has returned too few bytes, or unaligned ones");
    }
    given.bytes = bytes;
    return In(std::move(given));
  }

 private:
  const decltype(Gpu::allocate) allocate_;
};

absl::Status AddParameters(const EngineOptions& given, shardline::EngineOptions& options) {
  std::set<std::string> names;
  for (const Parameter& parameter : given.parameters) {
    if (parameter.name.empty() || !names.insert(parameter.name).second) {
      return absl::InvalidArgumentError(
          absl::StrCat("parameter ", options.params_size(), " needs a name of its own"));
    }
    int64_t numel = 1;
    for (const int64_t length : parameter.shape) {
      if (length <= 0 || length > kMostElements / numel) {
        return absl::InvalidArgumentError(absl::StrCat("'", parameter.name, "' has the shape [",
                                                       absl::StrJoin(parameter.shape, ", "), "]"));
      }
      numel *= length;
    }
    ParamSpec& spec = *options.add_params();
    spec.set_name(parameter.name);
    spec.set_type(kTypes.at(static_cast<size_t>(parameter.type)));
    spec.set_numel(numel);
    spec.set_trainable(parameter.trainable);
  }
  return names.empty() ? absl::InvalidArgumentError("there are no parameters") : absl::OkStatus();
}

// Those that all ranks have in common.
absl::StatusOr<shardline::EngineOptions> CommonOptions(const EngineOptions& given, bool one_host) {
  for (const float value : {given.gradient_clipping, given.initial_loss_scale}) {
    if (!std::isfinite(value) || value < 0) {
      return absl::InvalidArgumentError(
          "gradient_clipping and initial_loss_scale must be finite, and not negative");
    }
  }
  for (const Offload* offload : {&given.offload_optimizer, &given.offload_param}) {
    if ((offload->device == Offload::Device::kNvme) == offload->directory.empty()) {
      return absl::InvalidArgumentError("an offload has a directory if and only if it is to kNvme");
    }
  }
  shardline::EngineOptions options;
  SHARDLINE_RETURN_IF_ERROR(AddParameters(given, options));
  options.set_stage(given.stage);
  options.set_share_memory(one_host && !given.gpu.has_value());
  options.set_persistence_threshold(given.persistence_threshold);
  options.set_persistence_total(kMostElements);
  options.set_prefetch_size(given.prefetch_size);
  options.set_reduce_bucket_size(kMostElements);
  options.set_reduction(given.gpu.has_value() ? options.LIBRARY : options.ORDERED);
  options.set_max_norm(given.gradient_clipping);
  options.set_moments(2);
  options.set_passes(2);  // There may be several, so the budget must allow for their sum.
  LossScaleOptions& scale = *options.mutable_loss_scale();
  scale.set_initial(given.initial_loss_scale);
  scale.set_dynamic(given.initial_loss_scale > 0);
  scale.set_minimum(1);
  scale.set_window(StepRules().growth_window);
  scale.set_hysteresis(StepRules().hysteresis);
  options.mutable_offload_state()->set_tier(
      kTiers.at(static_cast<size_t>(given.offload_optimizer.device)));
  options.mutable_offload_weights()->set_tier(
      kTiers.at(static_cast<size_t>(given.offload_param.device)));
  if (given.device_budget) options.mutable_memory_budget()->set_device(*given.device_budget);
  if (given.host_budget) options.mutable_memory_budget()->set_host(*given.host_budget);
  return options;
}

absl::Status Compare(const shardline::EngineOptions& options, Channel& control) {
  const std::string bytes = options.SerializeAsString();
  SHARDLINE_ASSIGN_OR_RETURN(const int rank,
                             FirstDissenter(control, "the comparison of options",
                                            Fingerprint(std::as_bytes(std::span(bytes)))));
  if (rank == 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the options or parameters of rank ", rank, " differ from those of rank 0"));
}

// What a rank can get ready by itself.
struct Parts {
  shardline::EngineOptions options;
  std::unique_ptr<Device> device;
  CudaDevice* cuda = nullptr;
  std::optional<NcclApi> nccl;
  OffloadResources resources;
};

absl::Status Prepare(const EngineOptions& given, const Topology& topology, Parts& parts) {
  SHARDLINE_ASSIGN_OR_RETURN(parts.options, CommonOptions(given, topology.hosts() == 1));
  if (!given.offload_optimizer.directory.empty() || !given.offload_param.directory.empty()) {
    SHARDLINE_ASSIGN_OR_RETURN(parts.resources.io, shardline::Io::Create(In(given.io)));
  }
  if (!given.gpu.has_value()) {
    CpuDeviceOptions cpu;
    cpu.set_ranks_on_host(static_cast<int>(topology.members().size()));
    parts.device = MakeCpuDevice(cpu);
    return absl::OkStatus();
  }
  const Gpu& gpu = *given.gpu;
  SHARDLINE_ASSIGN_OR_RETURN(const CudaApi api, LoadCudaApi(gpu.driver));
  SHARDLINE_ASSIGN_OR_RETURN(
      auto cuda,
      CudaDevice::Create(api, gpu.ordinal, static_cast<CUstream>(gpu.stream),
                         gpu.allocate ? std::make_shared<CallersAllocator>(gpu) : nullptr));
  parts.cuda = cuda.get();
  parts.device = std::move(cuda);
  if (topology.size() > 1) {
    SHARDLINE_RETURN_IF_ERROR(SharedLibrary::Open(gpu.nccl).status());
    SHARDLINE_ASSIGN_OR_RETURN(parts.nccl, FindNcclApi(gpu.nccl));
  }
  return absl::OkStatus();
}

absl::Status FirstValue(shardline::Engine& engine, Device& device, ParamId id,
                        const Engine::Initializer& initializer, shardline::Buffer& whole) {
  const int64_t bytes = engine.layout()[id].numel * SizeOf(engine.layout()[id].dtype);
  SHARDLINE_ASSIGN_OR_RETURN(whole, device.Allocate(bytes, "a first value"));
  if (engine.layout().rank() != 0) return absl::OkStatus();
  SHARDLINE_ASSIGN_OR_RETURN(const shardline::Buffer on_host,
                             device.is_host() ? whole : MapZeros(bytes, "a first value"));
  SHARDLINE_RETURN_IF_ERROR(
      Caught([&] { return In(initializer(static_cast<int>(id), on_host.data())); }));
  if (device.is_host()) return absl::OkStatus();
  device.kernels().Copy(device.compute_stream(), on_host.data(), whole.data(), bytes);
  return device.compute_stream().Synchronize();
}

}  // namespace

absl::StatusOr<StartedEngine> StartEngine(const Job& job, const EngineOptions& options,
                                          const Engine::Initializer& initializer) {
  StartedEngine started;
  SHARDLINE_ASSIGN_OR_RETURN(started.connection, Connect(job));
  SHARDLINE_ASSIGN_OR_RETURN(HostChannels channels, OpenHostChannels(started.connection));
  const Topology& topology = started.connection->topology();
  Parts parts;
  const absl::Status ready = job.rank == 0 && !initializer
                                 ? absl::InvalidArgumentError("rank 0 needs an initializer")
                                 : Caught([&] { return Prepare(options, topology, parts); });
  SHARDLINE_RETURN_IF_ERROR(Lockstep(channels.control.get(), "the start").Agree(ready));
  SHARDLINE_RETURN_IF_ERROR(Compare(parts.options, *channels.control));
  parts.options.mutable_offload_state()->set_directory(options.offload_optimizer.directory);
  parts.options.mutable_offload_weights()->set_directory(options.offload_param.directory);
  parts.options.set_ranks_on_host(static_cast<int>(topology.members().size()));

  NcclOptions nccl;
  nccl.set_timeout_s(job.timeout_s);
  SHARDLINE_ASSIGN_OR_RETURN(
      Group group, parts.nccl.has_value()
                       ? ConnectNcclGroup(nccl, *parts.nccl, *parts.cuda, std::move(channels))
                       : MakeHostGroup(std::move(channels)));
  Device& device = *parts.device;
  started.cuda = parts.cuda;
  SHARDLINE_ASSIGN_OR_RETURN(
      started.engine, shardline::Engine::Create(std::move(parts.options), std::move(parts.device),
                                                std::move(group), std::move(parts.resources)));
  shardline::Engine& engine = *started.engine;
  for (const ParamId id : engine.layout().ids()) {
    shardline::Buffer whole;
    SHARDLINE_RETURN_IF_ERROR(
        engine.group().Agree(FirstValue(engine, device, id, initializer, whole), "a first value"));
    SHARDLINE_RETURN_IF_ERROR(engine.weights().SetInitialValue(id, whole));
  }
  SHARDLINE_RETURN_IF_ERROR(engine.weights().CommitWrites());
  return started;
}

}  // namespace shardline::sdk
