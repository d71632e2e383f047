#include "zero/adafactor.h"

#include <algorithm>
#include <initializer_list>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"
#include "zero/value_access.h"

namespace shardline {
namespace {

// The compute stream does all of the work, and the host waits only for copies from other tiers.
class AdafactorStep {
 public:
  AdafactorStep(EngineParts& parts, ValueAccess& values, EngineGroup& group)
      : parts_(parts), values_(values), group_(group) {}

  absl::Status Add(const AdafactorParam& param) {
    SHARDLINE_RETURN_IF_ERROR(parts_.CheckId(param.id));
    SHARDLINE_RETURN_IF_ERROR(parts_.CheckWholeWeights(param.id));
    const Param& spec = layout_[param.id];
    const auto unfit = [&](const char* why) {
      return absl::InvalidArgumentError(absl::StrCat("Adafactor's '", spec.name, "' ", why));
    };
    if (!parts_.scheduler->present().Has(param.id)) return unfit("has no gradient");
    if (spec.domain != 0) return unfit("differs between the data ranks");
    const int64_t area = param.height * param.width;
    if (param.height < 1 || param.width < 1 || spec.numel % area != 0) {
      return unfit("has another shape");
    }
    const auto keep = [&](const Buffer& floats) {
      return floats ? kept_.emplace_back(context_.device.Adopt(floats)).as<float>() : nullptr;
    };
    const int64_t first = layout_.owner(param.id) * spec.shard_numel;
    const AdafactorJob job = {.rule = param.rule,
                              .matrices = spec.numel / area,
                              .height = param.height,
                              .width = param.width,
                              .own = {first, first + layout_.Owned(param.id)},
                              .row_factors = keep(param.row_factors),
                              .column_factors = keep(param.column_factors),
                              .weight_rms = keep(param.weight_rms)};
    const bool fits = job.factored() ? param.column_factors.size() == job.columns() * kFloatBytes
                                     : job.width == 1;
    if (!fits || param.row_factors.size() != job.rows() * kFloatBytes ||
        (param.weight_rms && param.weight_rms.size() != kFloatBytes)) {
      return unfit("has state of another size");
    }
    ids_.push_back(param.id);
    jobs_.push_back(job);
    return absl::OkStatus();
  }

  // Only the first copy of each shard counts, and the sums go over all data ranks. So replicas get
  // the same bits, whatever their processors and the order of their links.
  absl::Status Run() {
    using enum AdafactorStage;
    SHARDLINE_RETURN_IF_ERROR(Allocate());
    const Domain& domain = layout_.domains().front();
    const bool counts = domain.replica == 0 && domain.rank == domain.owner;
    if (counts) {
      SHARDLINE_RETURN_IF_ERROR(Sweep({kRows, kStrips, kColumns, kWeights, kWeightTotal}));
    }
    SHARDLINE_RETURN_IF_ERROR(group_.SumFor(ids_.front(), sums_, "Adafactor's factors"));
    Launch({kFactors, kMeans}, jobs_);
    if (counts) SHARDLINE_RETURN_IF_ERROR(Sweep({kUpdates, kUpdateTotal}));
    SHARDLINE_RETURN_IF_ERROR(group_.SumFor(ids_.front(), update_squares_, "Adafactor's updates"));
    return Sweep({kWrite});
  }

 private:
  using Stages = std::initializer_list<AdafactorStage>;

  absl::Status Allocate() {
    std::vector<ParamId> narrow = ids_;
    std::erase_if(narrow, [&](ParamId id) { return !layout_[id].has_master; });
    SHARDLINE_RETURN_IF_ERROR(parts_.optimizer->state().Ensure(Optimizer::State::kMaster, narrow));
    int64_t sums = 0;
    int64_t scratch = 0;
    for (const AdafactorJob& job : jobs_) {
      sums += job.sum_floats();
      scratch += job.scratch_floats();
    }
    const int64_t shared = sums + std::ssize(jobs_);
    SHARDLINE_ASSIGN_OR_RETURN(
        const Buffer all,
        parts_.ledger.Allocate(MemoryCategory::kCopies, (shared + scratch) * kFloatBytes,
                               "Adafactor's sums"));
    context_.kernels.Fill(context_.compute, all.data(), 0, shared * kFloatBytes);
    sums_ = all.Slice(0, sums * kFloatBytes);
    update_squares_ = all.Slice(sums_.size(), std::ssize(jobs_) * kFloatBytes);
    auto* next_sums = all.as<float>();
    float* next_squares = next_sums + sums;
    float* next_scratch = next_sums + shared;
    for (AdafactorJob& job : jobs_) {
      job.sums = std::exchange(next_sums, next_sums + job.sum_floats());
      job.update_squares = next_squares++;
      job.scratch = std::exchange(next_scratch, next_scratch + job.scratch_floats());
    }
    return absl::OkStatus();
  }

  bool IsInReach(const Location& array) const {
    return !array || array.tier == Tier::DEVICE ||
           (array.tier == Tier::HOST && context_.device.is_host());
  }

  // Runs `stages` on all shards: at once on those that the device can use where they rest, and on
  // a copy of each of the others in turn.
  absl::Status Sweep(Stages stages) {
    const bool writes = std::ranges::count(stages, AdafactorStage::kWrite) > 0;
    const bool weighs = writes || std::ranges::count(stages, AdafactorStage::kWeights) > 0;
    std::vector<AdafactorJob> in_place;
    for (size_t i = 0; i < jobs_.size(); ++i) {
      const ParamId id = ids_[i];
      AdafactorJob job = jobs_[i];
      if (job.own.size() == 0) continue;
      Buffer gradient_copy;
      const Location gradient = parts_.scheduler->shards()[id];
      job.gradient = reinterpret_cast<float*>(gradient.data);
      if (!IsInReach(gradient) || layout_[id].gradient_dtype != DType::kFloat32) {
        SHARDLINE_ASSIGN_OR_RETURN(gradient_copy, values_.ReadGradient(id, /*whole=*/false));
        job.gradient = gradient_copy.as<float>();
      }
      Buffer weight_copy;
      if (weighs) {
        SHARDLINE_ASSIGN_OR_RETURN(weight_copy, FindWeight(id, job));
      }
      if (!gradient_copy && !weight_copy) {
        in_place.push_back(job);
        continue;
      }
      Launch(stages, {job});
      if (writes && gradient_copy) {
        SHARDLINE_RETURN_IF_ERROR(values_.SetNextWeight(id, gradient_copy));
      }
    }
    Launch(stages, in_place);
    return context_.compute.status();
  }

  // Points `job` at the weight. Returns the copy that it has had to make, if any.
  absl::StatusOr<Buffer> FindWeight(ParamId id, AdafactorJob& job) {
    const Location weight = parts_.weights->Written(id);
    const Location master = parts_.optimizer->state().Find(id, Optimizer::State::kMaster);
    if (IsInReach(weight) && IsInReach(master)) {
      job.weight = {weight.data, layout_[id].dtype};
      job.master = reinterpret_cast<const float*>(master.data);
      return Buffer();
    }
    SHARDLINE_ASSIGN_OR_RETURN(Buffer copy, values_.ReadMaster(id, /*whole=*/false));
    job.weight = {copy.data()};
    return copy;
  }

  void Launch(Stages stages, const std::vector<AdafactorJob>& jobs) {
    for (const AdafactorStage stage : stages) {
      context_.kernels.Adafactor(context_.compute, {stage, jobs});
    }
  }

  EngineParts& parts_;
  ValueAccess& values_;
  EngineGroup& group_;
  const Context& context_ = parts_.context;
  const Layout& layout_ = parts_.layout;
  std::vector<ParamId> ids_;
  std::vector<AdafactorJob> jobs_;  // For each of those, without its gradient and its weight.
  std::vector<Buffer> kept_;
  Buffer sums_;
  Buffer update_squares_;
};

}  // namespace

absl::Status ValueAccess::StepAdafactor(std::span<const AdafactorParam> params) {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckTraining());
  if (layout_.reproducible()) {
    return absl::FailedPreconditionError("Adafactor's sums depend on the number of ranks");
  }
  if (params.empty()) return absl::OkStatus();
  const Tracer::Call call(parts_.tracer, "update");
  AdafactorStep step(parts_, *this, group_);
  for (const AdafactorParam& param : params) SHARDLINE_RETURN_IF_ERROR(step.Add(param));
  parts_.scheduler->shards().Finish(context_.compute);
  return step.Run();
}

}  // namespace shardline
