#ifndef SHARDLINE_ZERO_GRADIENTS_ROUND_SCHEDULER_H_
#define SHARDLINE_ZERO_GRADIENTS_ROUND_SCHEDULER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "core/device/buffer.h"
#include "zero/gradients/gradient_shards.h"
#include "zero/layout/rounds.h"
#include "zero/state/buffer_table.h"
#include "zero/state/context.h"
#include "zero/state/round_pace.h"

namespace shardline {

// Turns gradients that arrive in any order, twice or not at all, differently on each rank, into
// rounds that all ranks run in one order.
//
// A gradient waits in a pool for its round. The next round goes when it is complete and a bucket
// is free; or, when the pool is full or the pass ends, with zeros for what is missing. A gradient
// whose round has gone is late. After the pass the ranks agree on extra rounds for those.
//
// Where weights are gathered, a full pool waits for RunUpTo. On GPUs, so does every round.
//
// Replicas average each shard right after its round in a window's last pass, or else in Flush. A
// caller that cannot know calls any pass the last. So they wait for as many such passes as the
// previous window had.
class RoundScheduler final : public RoundPace {
 public:
  RoundScheduler(const Context& context, std::unique_ptr<GradientShards> shards);

  // Sets the planned rounds, between windows. `deferred` gradients go only in a window's last pass.
  absl::Status SetOrder(std::span<const ParamId> order, const ParamSet& deferred);
  // Frees what SetOrder would, for the same `deferred`.
  void SetDeferred(const ParamSet& deferred);

  // `last` says that it is a window's last pass. Until then, stages 0 and 1 only add gradients up
  // on this rank. A pass that reduces is collective. Within a pass it does nothing.
  // `step` is StepState::steps.
  absl::Status BeginPass(bool last, uint32_t step);
  // Between passes, alike on all ranks. While it is set, passes only add gradients up on this rank,
  // at any stage, and Flush reduces the sums. Reproducible mode still reduces in every pass.
  void set_coalesces(bool coalesces) { coalesces_ = coalesces; }
  // Frees the memory for those sums. Needs `settled`.
  void FreeLocalSums() { local_sums_.Clear(); }
  // Takes one whole gradient of the current pass, in its parameter's type, and may run rounds. In
  // reproducible mode a second one for the same parameter is an error.
  absl::Status Add(ParamId id, const Buffer& gradient);
  // Collective if the pass reduces. Outside a pass it does nothing.
  absl::Status EndPass();

  Demand demand(bool done) const override;
  absl::Status RunUpTo(int64_t count) override;
  int64_t schedule_number() const override;

  // Collective. Ends the pass and queues the reduction of all that this rank still has.
  absl::Status Flush();
  // Replaces this rank's elements of a gradient by `own`, in fp32. Needs `settled`.
  absl::Status Overwrite(ParamId id, const Buffer& own);
  // Starts a new window, for all parameters or for one, between passes.
  void Clear();
  void Clear(ParamId id);
  // After Flush: starts a new window, whose passes add to the gradients of the last.
  void BeginWindow();

  // Returns the parameters that got a gradient since the last call: on this rank, and on the
  // others as far as it has heard.
  std::vector<ParamId> TakeArrivals();
  // Whether the shards hold all gradients of the window so far, as they do after Flush.
  bool settled() const { return settled_; }
  // Whether a pass has left all ranks so, which spares them a Flush.
  bool flushed() const { return settled_ && exchanged_; }

  // After Flush: the parameters for which any rank had a gradient in this window, and whether any
  // needed an extra round.
  const ParamSet& present() const { return present_; }
  bool had_extra_rounds() const { return had_extra_rounds_; }

  // The sums that the rounds add to.
  GradientShards& shards() { return *shards_; }
  // Whether a pass has begun and not ended.
  bool in_pass() const { return in_pass_; }
  // The most that waiting gradients, late ones included, have taken at once.
  int64_t peak_waiting_bytes() const { return peak_bytes_; }

 private:
  struct Gradient {
    Buffer buffer;
    DType dtype = DType::kFloat32;
    bool owned = false;  // The caller's may share memory with another parameter's.

    Elements elements() const { return {buffer.data(), dtype}; }
  };

  struct Pool {
    PerParam<Gradient> gradients;
    int64_t bytes = 0;
  };

  struct Schedule {
    std::vector<Round> rounds;
    PerParam<ptrdiff_t> first_round;  // -1 if there is none.
  };

  void Fill(Schedule& schedule, std::span<const ParamId> order) const;
  const std::vector<Round>& rounds() const { return now_->rounds; }
  bool IsOverfull(int64_t bytes) const;
  absl::Status AddToPool(ParamId id, Gradient gradient);
  Buffer LocalSum(ParamId id) const;
  absl::Status AddLocalSumsToPool(std::span<const ParamId> ids);
  absl::Status RunPlannedRound();
  void RunRound(const Round& round, bool widen, Pool& pool);
  absl::Status RunExtraRounds(const char* label);

  const Context& context_;
  const std::unique_ptr<GradientShards> shards_;
  const bool paced_;

  int64_t plans_ = 0;
  Schedule last_;
  Schedule earlier_;  // Without the deferred gradients. It is used only if there are some.
  Schedule* now_ = &last_;
  ParamSet deferred_;
  std::vector<size_t> missing_;  // For each round, the gradients that have not arrived.
  ptrdiff_t next_round_ = 0;
  Pool planned_;
  Pool late_;
  int64_t peak_bytes_ = 0;

  BufferTable local_sums_;  // For those that have no room around their shard.
  ParamSet summed_locally_;

  ParamSet arrived_;  // In this pass, if it reduces.
  ParamSet untaken_;  // By TakeArrivals.
  ParamSet present_;
  bool settled_ = true;
  bool exchanged_ = false;  // In this window.
  bool in_pass_ = false;
  bool reduces_ = false;
  bool averages_ = false;    // The replicas do, after each round.
  int64_t last_passes_ = 0;  // That the caller has called so, in this window.
  int64_t expected_last_passes_ = 1;
  bool coalesces_ = false;
  bool coalesced_ = false;       // In this window.
  bool had_local_pass_ = false;  // On any rank, once a pass that reduces has begun.
  bool had_extra_rounds_ = false;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_GRADIENTS_ROUND_SCHEDULER_H_
