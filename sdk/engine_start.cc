#include <array>
#include <cmath>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/base/status_macros.h"
#include "core/device/host_memory.h"
#include "sdk/border.h"
#include "sdk/connect.h"
#include "sdk/engine_parts.h"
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

OffloadOptions OffloadOptionsOf(const Offload& given) {
  OffloadOptions options;
  options.set_tier(kTiers.at(static_cast<size_t>(given.device)));
  options.set_directory(given.directory);
  return options;
}

// Checks the caller's options, and turns them into the runtime's.
absl::StatusOr<StartRequest> MakeRequest(const EngineOptions& given, const HostMap& map, int rank) {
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
  const int shard_size = given.stage == 0 ? 0 : given.shard_size;  // Stage 0 has no shards.
  // Nothing travels on the shared path, so one host would not give the numbers of several.
  const bool quantizes = (given.quantized_weights && given.stage == 3) ||
                         (given.quantized_gradients && given.stage > 0);
  const bool always_copy = quantizes && map.hosts.size() > 1;
  StartRequest request = {
      .engine = ChoosePath(map, rank, given.gpu.has_value(), always_copy, shard_size),
      .io = In(given.io)};
  if (const std::optional<Gpu>& gpu = given.gpu) {
    request.gpu = {.driver = gpu->driver,
                   .nccl = gpu->nccl,
                   .load_nccl = true,
                   .ordinal = gpu->ordinal,
                   .stream = static_cast<CUstream>(gpu->stream),
                   .allocator = gpu->allocate ? std::make_shared<CallersAllocator>(*gpu) : nullptr};
  }
  shardline::EngineOptions& options = request.engine;
  SHARDLINE_RETURN_IF_ERROR(AddParameters(given, options));
  options.set_stage(given.stage);
  options.mutable_mesh()->set_shard_size(shard_size);
  options.set_persistence_threshold(given.persistence_threshold);
  options.set_persistence_total(kMostElements);
  options.set_prefetch_size(given.prefetch_size);
  options.set_reduce_bucket_size(kMostElements);
  options.set_reduction(given.gpu.has_value() ? options.LIBRARY : options.ORDERED);
  options.set_max_norm(given.gradient_clipping);
  options.set_eight_bit_moments(given.eight_bit_moments);
  options.set_bf16_masters(given.bf16_masters);
  options.set_quantized_weights(given.quantized_weights);
  options.set_quantized_gradients(given.quantized_gradients);
  options.set_moments(2);
  options.set_passes(2);  // There may be several, so the budget must allow for their sum.
  LossScaleOptions& scale = *options.mutable_loss_scale();
  scale.set_initial(given.initial_loss_scale);
  scale.set_dynamic(given.initial_loss_scale > 0);
  scale.set_minimum(1);
  scale.set_window(StepRules().growth_window);
  scale.set_hysteresis(StepRules().hysteresis);
  *options.mutable_offload_state() = OffloadOptionsOf(given.offload_optimizer);
  *options.mutable_offload_weights() = OffloadOptionsOf(given.offload_param);
  if (given.device_budget) options.mutable_memory_budget()->set_device(*given.device_budget);
  if (given.host_budget) options.mutable_memory_budget()->set_host(*given.host_budget);
  for (const auto& [field, name] : {std::pair{"offload_state", "offload_optimizer"},
                                    {"offload_state.tier", "offload_optimizer.device"},
                                    {"offload_weights", "offload_param"},
                                    {"offload_weights.tier", "offload_param.device"},
                                    {"memory_budget.device", "device_budget"},
                                    {"memory_budget.host", "host_budget"},
                                    {"DISK", "kNvme"}}) {
    SettingName& setting = *options.add_names();
    setting.set_field(field);
    setting.set_name(name);
  }
  return request;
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

absl::StatusOr<ConnectedEngine> ConnectAndStart(const Job& job, const EngineOptions& options,
                                                const Engine::Initializer& initializer) {
  SHARDLINE_ASSIGN_OR_RETURN(const Membership member, Connect(job));
  const absl::StatusOr<StartRequest> request =
      job.rank == 0 && !initializer
          ? absl::InvalidArgumentError("rank 0 needs an initializer")
          : Caught([&] { return MakeRequest(options, member.map, job.rank); });
  SHARDLINE_ASSIGN_OR_RETURN(StartedEngine started, StartEngine(member.connection, request));
  Device& device = *started.device;
  shardline::Engine& engine = *started.engine;
  for (const ParamId id : engine.layout().ids()) {
    shardline::Buffer whole;
    SHARDLINE_RETURN_IF_ERROR(
        engine.group().Agree(FirstValue(engine, device, id, initializer, whole), "a first value"));
    SHARDLINE_RETURN_IF_ERROR(engine.weights().SetInitialValue(id, whole));
  }
  SHARDLINE_RETURN_IF_ERROR(engine.weights().CommitWrites());
  return ConnectedEngine{std::move(started), member.connection};
}

}  // namespace shardline::sdk
