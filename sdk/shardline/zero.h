// Sharded training of a model whose forward and backward passes are the caller's.

#ifndef SHARDLINE_SDK_SHARDLINE_ZERO_H_
#define SHARDLINE_SDK_SHARDLINE_ZERO_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardline/aio.h"
#include "shardline/comm.h"
#include "shardline/core.h"

namespace shardline::sdk {

struct Parameter {
  // The 16-bit types get fp32 masters.
  enum class Type : uint8_t { kFloat32, kBFloat16, kFloat16 };

  // Its key in checkpoints, as in PyTorch's state_dict.
  std::string name;
  std::vector<int64_t> shape;
  Type type = Type::kFloat32;
  bool trainable = true;
};

struct Offload {
  enum class Device : uint8_t { kNone, kCpu, kNvme };

  Device device = Device::kNone;
  // For kNvme. The swap file has no name there, so nothing can be left behind.
  std::string directory;
};

// The same on all ranks, but for directories, `io` and `gpu`. Sizes count elements.
struct EngineOptions {
  // In the order in which the forward pass uses them. Calls refer to one by its index.
  std::vector<Parameter> parameters;
  int stage = 3;
  // Of gradients and optimizer state at stages 1 to 3, and of weights at stage 3.
  Offload offload_optimizer;
  Offload offload_param;
  IoOptions io;
  // The most that a rank's engine holds, in bytes.
  std::optional<int64_t> device_budget;
  std::optional<int64_t> host_budget;

  // The largest global norm. 0 turns clipping off.
  float gradient_clipping = 1;
  // If positive, where a dynamic loss scale starts. Multiply the loss by Engine::loss_scale.
  float initial_loss_scale = 0;
  // At stage 3: parameters up to this size stay whole, and this much is gathered ahead of its use.
  int64_t persistence_threshold = 100'000;
  int64_t prefetch_size = 50'000'000;

  // Without it the device is the CPU.
  std::optional<Gpu> gpu;

  // If positive, each run of this many ranks shards the model by itself, and the runs average their
  // gradients once in a step. It must divide the number of ranks.
  int shard_size = 0;

  // These are lossy, and trade exactness for bytes. The optimizer's moments rest in 8 bits.
  bool eight_bit_moments = false;
  // Parameters in bf16 get no masters, and their updates are rounded stochastically.
  bool bf16_masters = false;
  // With several ranks: at stage 3, Gather within a pass returns weights that have travelled in
  // int8, and at stages 1 to 3 gradients travel in int4.
  bool quantized_weights = false;
  bool quantized_gradients = false;
};

// Parameters that are updated with the same settings, which have torch.optim's meanings.
struct ParameterGroup {
  enum class Algorithm : uint8_t { kAdamW, kAdam, kSgd };

  // Without it, all that are trainable.
  std::optional<std::vector<int>> parameters;
  Algorithm algorithm = Algorithm::kAdamW;
  double learning_rate = 1e-3;
  double weight_decay = 0;
  // For Adam and AdamW.
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  // For SGD.
  double momentum = 0;
};

struct StepResult {
  // Over all ranks, before clipping.
  float gradient_norm = 0;
  // A gradient was not finite, so nothing has changed.
  bool skipped = false;
};

// One rank of the model. All ranks must make the same calls in the same order, with the exception
// that gradients may be missing or come in any order. Weights and gradients are device memory, in
// the parameter's type and row-major order. On a GPU they are ordered with the caller's stream.
//
// After an error, `status` tells whether it can go on. A new one can load the last checkpoint.
// One thread at a time may use it, except that any may call Abort. Engines are independent.
class SHARDLINE_API Engine {
 public:
  // Writes the first value of a parameter to host memory. Only rank 0 is asked.
  using Initializer = std::function<Status(int parameter, void* values)>;

  // One parameter at a time is whole. A budget that cannot be met is refused with the smallest that
  // can, and options that differ between ranks are refused on all.
  static Result<std::unique_ptr<Engine>> Create(const Job& job, const EngineOptions& options,
                                                const Initializer& initializer);
  // Ends its threads. It waits for the disk and the GPU, and at most the deadline for other ranks.
  virtual ~Engine() = default;

  // Says that the uses of a forward pass come next, so that they can be prefetched.
  virtual Status BeginForward() = 0;
  // The whole weight, to be read until the matching Release.
  virtual Result<const void*> Gather(int parameter) = 0;
  // Ends one Gather of the parameter.
  virtual Status Release(int parameter) = 0;

  // `last` says that Step follows this pass. The gradients of a step's passes are added up, and
  // averaged over the ranks.
  virtual Status BeginBackward(bool last) = 0;
  // The gradient must stay unchanged until the engine drops its owner. Without an owner it must
  // stay alive and unchanged until Step has succeeded, or the engine is gone.
  virtual Status Reduce(int parameter, Buffer gradient) = 0;
  // Ends the pass that BeginBackward began, after its last Reduce.
  virtual Status EndBackward() = 0;
  // Updates each parameter that got a gradient on any rank. Every trainable one must be in one
  // group, and none may be gathered.
  virtual Result<StepResult> Step(std::span<const ParameterGroup> groups) = 0;

  // Once it is not ok, as after the loss of a rank or a disk, the engine can only be destroyed.
  virtual Status status() const = 0;
  // The steps so far, skipped and loaded ones included.
  virtual int64_t steps() const = 0;
  // What to multiply the next loss by.
  virtual float loss_scale() const = 0;

  // NOLINTBEGIN(google-default-arguments): nothing outside the SDK derives from Engine.
  // Between steps. The checkpoint is whole or absent, durable on return, and loads on any ranks and
  // in Python. The tag defaults to global_step<N>. A failure leaves the engine usable.
  virtual Status Save(const std::string& directory, const std::string& tag = "") = 0;
  // Between steps, with nothing gathered. Loads `tag`, or the latest checkpoint. The code is
  // kNotFound only if there is none. One that is damaged or of another model changes nothing.
  virtual Status Load(const std::string& directory, const std::string& tag = "") = 0;
  // NOLINTEND(google-default-arguments)

  // On a GPU: the caller's work goes on in this cudaStream_t, which must outlive the engine.
  virtual Status UseStream(void* stream) = 0;
  // As Io::TakeNotices.
  virtual std::vector<std::string> TakeNotices() = 0;
  // Makes a call that is waiting for other ranks, and all later ones, fail on every rank.
  virtual void Abort() = 0;
};

}  // namespace shardline::sdk

#endif  // SHARDLINE_SDK_SHARDLINE_ZERO_H_
