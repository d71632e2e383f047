#include "zero/save_job.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "aio/pinned_memory.h"
#include "core/base/status_macros.h"
#include "core/cpu/cpu_stream.h"
#include "zero/checkpoint/checkpoint_format.h"
#include "zero/checkpoint/coded_arrays.h"
#include "zero/state/buffer_table.h"

namespace shardline {
namespace {

constexpr const char* kLabel = "the saving of a checkpoint";

// Coded shards are read this many elements at a time, in whole blocks of the disk's checksums.
constexpr int64_t kCodedWindow = 8 * Sizes::kCodedBlockElements;
static_assert(kChecksumBlockBytes % Sizes::kCodedBlockElements == 0);
// Of both types of moments.
constexpr int64_t kCodedBlockBytes = kBlockElements + kScaleBytes;

Manifest::Array ArrayOf(std::string key, std::string_view dtype,
                        const std::vector<int64_t>& shape) {
  Manifest::Array array;
  array.set_key(std::move(key));
  array.set_dtype(dtype);
  array.mutable_shape()->Assign(shape.begin(), shape.end());
  return array;
}

absl::Status CheckBytes(const OwnPiece& piece, int64_t bytes) {
  SHARDLINE_ASSIGN_OR_RETURN(const int64_t expected, BytesOf(piece));
  if (expected == bytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the shape of '", piece.array.key(), "' does not fit its ", bytes, " bytes"));
}

std::optional<Manifest::LossScale> LossScaleOf(const Context& context, Optimizer& optimizer) {
  if (!context.options.loss_scale().dynamic()) return std::nullopt;
  const StepState& state = optimizer.step_state();
  Manifest::LossScale scale;
  scale.set_scale(state.loss_scale);
  scale.set_good_steps(state.good_steps);
  scale.set_hysteresis(state.hysteresis);
  scale.set_futile_skips(state.futile_skips);
  return scale;
}

}  // namespace

// 1. Create the HostAccess, whose copies follow the compute stream's work so far.
// 2. List the shards of which this rank has the first copy, and where they rest.
// 3. CheckpointWriter::Begin puts the ranks' lists together and creates the files.
// The ranks agree after each step, so that none waits in the next for one that has failed. Run or
// Start then writes the shards, and Run or Wait orders the compute stream after their reads.
absl::StatusOr<std::unique_ptr<SaveJob>> SaveJob::Begin(const Context& context, Weights& weights,
                                                        Optimizer& optimizer, SaveRequest request) {
  Lockstep ranks(&context.group.all(), kLabel);
  absl::StatusOr<HostAccess> access = HostAccess::Create(context);
  SHARDLINE_RETURN_IF_ERROR(ranks.Agree(access.status()));
  auto saving = absl::WrapUnique(new SaveJob(context, *std::move(access)));
  std::vector<OwnPiece> pieces;
  absl::Status status = saving->Describe(request, weights, optimizer, pieces);
  status.Update(saving->Attach(request, pieces));
  SHARDLINE_RETURN_IF_ERROR(ranks.Agree(status));
  SHARDLINE_ASSIGN_OR_RETURN(
      saving->writer_,
      CheckpointWriter::Begin(request.target, pieces, LossScaleOf(context, optimizer),
                              request.storage, &context.device, ranks));
  if (context.options.quantized_gradients() || context.options.bf16_masters()) {
    saving->writer_->set_steps(optimizer.step_state().steps);
  }
  return saving;
}

absl::Status SaveJob::Describe(const SaveRequest& request, Weights& weights, Optimizer& optimizer,
                               std::vector<OwnPiece>& pieces) {
  for (const SaveRequest::Param& saved : request.params) {
    if (!context_.layout.IsFirstCopy(saved.id)) continue;
    const Param& param = context_.layout[saved.id];
    const auto add = [&](std::string_view prefix, DType dtype, const Location& location,
                         const Tiers::TierPath& path) -> Manifest::Array& {
      pieces.push_back({ArrayOf(absl::StrCat(prefix, saved.name), "", saved.shape), saved.region,
                        param.shard_numel, context_.layout.owner(saved.id)});
      SetStoredType(pieces.back().array, dtype);
      shards_[pieces.back().array.key()] = {location, path.disk.get()};
      return pieces.back().array;
    };
    Manifest::Array& weight =
        add(kWeightPrefix, param.dtype, weights.Shard(saved.id), context_.tiers.weights());
    SHARDLINE_RETURN_IF_ERROR(
        CheckBytes({weight, saved.region}, param.numel * SizeOf(param.dtype)));
    SHARDLINE_ASSIGN_OR_RETURN(const int64_t steps, optimizer.state().ReadSteps(saved.id));
    weight.set_steps(steps);
    if (!param.sharded) whole_weights_.push_back(&shards_[weight.key()]);
    for (const OptimizerState::Array kind : OptimizerState::kArrays) {
      if (const Location location = optimizer.state().Find(saved.id, kind)) {
        add(kStatePrefixes[static_cast<int>(kind)], optimizer.state().TypeOf(saved.id, kind),
            location, context_.tiers.state());
      }
    }
  }
  if (std::ranges::any_of(pieces, [](const OwnPiece& own) { return own.array.has_encoding(); })) {
    SHARDLINE_ASSIGN_OR_RETURN(
        coded_, AllocatePinned(&context_.device, kCodedWindow / kBlockElements * kCodedBlockBytes,
                               "a checkpoint's staging"));
  }
  return absl::OkStatus();
}

absl::Status SaveJob::Attach(SaveRequest& request, std::vector<OwnPiece>& pieces) {
  attachments_ = std::move(request.attachments);
  for (auto& [key, dtype, shape, bytes, region, piece_elements, place] : attachments_) {
    pieces.push_back({ArrayOf(key, dtype, shape), region, piece_elements, place});
    SHARDLINE_RETURN_IF_ERROR(CheckBytes(pieces.back(), bytes.size()));
    shards_[key] = {{Tier::HOST, bytes.size(), bytes.data()}};
  }
  return absl::OkStatus();
}

absl::Status SaveJob::Fill(const Manifest::Array& array, int64_t offset, const Buffer& to) {
  const bool of_scales = !shards_.contains(array.key());
  const Shard& shard = shards_.at(array.key().substr(of_scales ? kScalesPrefix.size() : 0));
  if (!of_scales && !array.has_encoding()) return access_.Read(shard, offset, to);

  // Where the wanted bytes lie in each block.
  const int64_t start = of_scales ? kBlockElements : 0;
  const int64_t width = of_scales ? kScaleBytes : kBlockElements;
  for (int64_t done = 0; done < to.size();) {
    const int64_t blocks =
        std::min(CeilDiv(to.size() - done, width), kCodedWindow / kBlockElements);
    SHARDLINE_RETURN_IF_ERROR(access_.Read(shard, (offset + done) / width * kCodedBlockBytes,
                                           coded_.Slice(0, blocks * kCodedBlockBytes)));
    for (int64_t block = 0; block < blocks; ++block, done += width) {
      std::memcpy(to.data() + done, coded_.data() + block * kCodedBlockBytes + start,
                  std::min(width, to.size() - done));
    }
  }
  return absl::OkStatus();
}

absl::Status SaveJob::Finish(Channel& channel) {
  Lockstep ranks(&channel, kLabel);
  const auto fill = [&](const Manifest::Array& array, int64_t offset, const Buffer& to) {
    return Fill(array, offset, to);
  };
  return writer_->Finish(fill, ranks);
}

absl::Status SaveJob::Run() {
  const absl::Status status = Finish(context_.group.all());
  access_.Join(context_.compute);
  return status;
}

bool SaveJob::CopyWholeWeights(int64_t room) {
  int64_t bytes = 0;
  for (const Shard* shard : whole_weights_) bytes += shard->location.bytes;
  if (bytes == 0) return true;
  if (bytes > room) return false;
  copies_ = AllocateIn(BufferTable::MemoryKind::kHost, context_, MemoryCategory::kCopies, bytes,
                       "the weights of a checkpoint")
                .value_or(Buffer());
  if (!copies_) return false;
  bytes = 0;
  for (Shard* shard : whole_weights_) {
    const Buffer copy = copies_.Slice(bytes, shard->location.bytes);
    if (!access_.Read(*shard, 0, copy).ok()) return false;  // The save will meet the error too.
    shard->location = {Tier::HOST, copy.size(), copy.data()};
    bytes += copy.size();
  }
  return true;
}

// 1. Copy this rank's shards of whole weights, which the caller may write in place at any time. All
//    other shards change only in calls that wait for the save first.
// 2. Agree on whether every rank could, so that all block or none does.
// 3. Write on a thread. It uses the background channel, because training goes on using the control
//    channel, and two threads' collectives have no common order.
bool SaveJob::Start(int64_t room) {
  const absl::Status own = CopyWholeWeights(room) ? absl::OkStatus() : absl::CancelledError();
  const bool copied = Lockstep(&context_.group.all(), kLabel).Agree(own).ok();
  thread_ = MakeQueuedStream();
  {
    const Ranges::Range range = context_.ranges.OnThread(
        *thread_, "save thread", [] { return std::string("save_in_background"); });
    thread_->Enqueue([this] { return Finish(*context_.group.background); });
  }
  if (!copied) Wait().IgnoreError();
  return copied;
}

absl::Status SaveJob::Wait() {
  const absl::Status status = thread_->Synchronize();
  access_.Join(context_.compute);
  return status;
}

}  // namespace shardline
