#ifndef SHARDLINE_ZERO_GRADIENTS_GRADIENT_SHARDS_H_
#define SHARDLINE_ZERO_GRADIENTS_GRADIENT_SHARDS_H_

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/kernels/exact_sum.h"
#include "zero/gradients/reduce_strategy.h"
#include "zero/gradients/replica_exchange.h"
#include "zero/gradients/round_coder.h"
#include "zero/layout/rounds.h"
#include "zero/state/buffer_table.h"
#include "zero/state/context.h"

namespace shardline {

// This rank's shards of the gradients of one accumulation window, averaged over the ranks or in
// reproducible mode summed, with the sum of squares of each. Rounds add to them, on the reduce
// stream. A shard rests in its parameter's `gradient_dtype`. If that is bf16, each round sums in
// fp32 and rounds the result once.
//
// A round averages only within a shard group. Where a shard has replicas, the average over those
// follows on the replica stream, so that a slow link between them holds up no later round, unless
// that needs the chunk of an offloaded shard. Until then the shard and its sum of squares are this
// replica's own.
//
// Offloaded shards pass through the device a round at a time: what is there is brought in, added
// to and sent back. So the norm is summed on the device in any tier.
class GradientShards {
 public:
  // Collective. Allocates the buckets and the norms, but no shard. `context` must outlive the
  // result.
  static absl::StatusOr<std::unique_ptr<GradientShards>> Create(const Context& context);

  // Creates the shards that `ids` lack. A shard must exist before anything is added to it.
  absl::Status Ensure(std::span<const ParamId> ids) { return shards_.Ensure(ids); }

  // Takes the shard, if it exists, to `tier`, and waits for the copy. Needs idle streams.
  absl::Status Move(ParamId id, Tier tier) { return shards_.Move(id, tier); }

  // As BufferTable::Park. Only the shards in `present` keep their values.
  absl::Status Park(bool pinned, const ParamSet& present);
  // Frees the buckets, which must be idle and this rank's own.
  void FreeBuckets();
  // Undoes both. It must come before anything is added or written.
  absl::Status Unpark();

  // It must be told of each pass and step.
  RoundCoder& coder() { return coder_; }

  // Whether Reduce could pack a bucket without waiting for an earlier round.
  bool HasFreeBucket() const { return free_[next_] == nullptr || free_[next_]->Reached(); }

  // Collective. Packs the whole gradients that `source` gives, with zeros for null ones, and adds
  // their average. Only the compute stream reads them. `widen` sends them in fp32,
  // wherever they do not travel as codes.
  //
  // `lent` is the gradient of the round's first parameter, if nothing writes it any more. That may
  // then travel from where it lies, and is held until it has.
  //
  // With `averages` the replicas then average the round's shards. That must be the same for all
  // rounds of a parameter in one pass, and JoinReplicas must follow before its next round.
  void Reduce(const Round& round, bool widen, bool averages,
              absl::FunctionRef<Elements(ParamId)> source, const Buffer& lent);
  // Makes the compute stream wait for the rounds that read lent gradients, and lets those go.
  void ReturnLent();

  // Those of `ids` that have had a round since their replicas last averaged them.
  std::vector<ParamId> Unaveraged(const ParamSet& ids) const;
  // Collective. Has the replicas average those.
  void AverageReplicas(std::span<const ParamId> ids);
  // Makes the reduce stream wait for the replicas. All calls below rely on that.
  void JoinReplicas() { context_.reduce.WaitFor(context_.replicate); }

  // Replaces a shard by `own`, or adds that to it. No other rank takes part.
  void WriteLocally(ParamId id, Elements own, bool add);

  // The whole fp32 array that the shard lies in, if it has one and holds nothing yet. The compute
  // stream may use it until the parameter's first round, which may take it as its source.
  Buffer WholeArray(ParamId id) const;

  // Starts a new window, for all parameters or for one.
  void Clear();
  void Clear(ParamId id);

  // Makes `stream` wait until all sums are at rest.
  void Finish(Stream& stream) const;

  // Where the shard rests, or empty if it does not exist. Read it after Finish.
  Location operator[](ParamId id) const { return shards_.Locate(id); }
  // For each parameter, at its `SlotOf`, `terms` doubles that add up to its sum of squares. The
  // first `counted` slots are those that count in the norm.
  const double* squares() const {
    return (exact_squares_ ? exact_squares_ : squares_).as<double>();
  }
  int64_t SlotOf(ParamId id) const { return slots_[id]; }
  int64_t counted() const { return counted_; }
  static int terms(const Layout& layout) { return layout.reproducible() ? kLimbs : 1; }

 private:
  // A sum into part of a shard, from its element `begin` on. `job.to` is yet to be set.
  struct Sum {
    ParamId id;
    int64_t begin;
    SumJob job;
  };

  struct Chunk {
    Buffer memory;
    EventPtr free;
  };

  explicit GradientShards(const Context& context);

  absl::Status AllocateBuckets();
  void ConnectPeers();
  bool offloaded() const { return context_.layout.state_tier() != Tier::DEVICE; }
  // Together they must be no wider than a round. If they are those of `averaged`, the replicas then
  // average them. Sums of no rows only do that.
  void Run(std::span<const Sum> sums, const Round* averaged = nullptr);
  // `jobs` are those of `sums`, with their destinations.
  void Launch(std::span<const Sum> sums, std::vector<SumJob> jobs, const Round* averaged);

  // Orders the streams for the zeroing of norms.
  void BeginClear();

  // The rows of `round` within `whole`, or none if it must be packed.
  std::vector<Piece> LooseRows(const Round& round, DType dtype, const Buffer& whole) const;
  // The type in which `round` is packed.
  DType PackedType(const Round& round, bool widen) const;
  // What gradients are divided by before they travel in `dtype`.
  double Predivisor(DType dtype) const;
  // `own_row` is as in ReduceStrategy.
  void Pack(const Round& round, Elements bucket, Elements own_row,
            absl::FunctionRef<Elements(ParamId)> source);
  // As ReduceStrategy::WriteEarlier. The shards must be on the device.
  void WriteEarlier(const Round& round, float* row);
  void Accumulate(const Round& round, double predivisor, const ReduceStrategy::Rows& rows,
                  bool averages);
  double* SquaresOf(ParamId id) const { return squares_.as<double>() + slots_[id]; }

  const Context& context_;
  RoundCoder coder_;
  std::vector<std::unique_ptr<ReduceStrategy>> strategies_;  // For each domain.
  ReplicaExchange replicas_;
  std::array<EventPtr, ReduceStrategy::kBuckets> free_;
  std::array<Buffer, ReduceStrategy::kBuckets> lent_;  // Until `free_`.
  int next_ = 0;
  BufferTable shards_;
  std::array<Chunk, Sizes::kGradientChunks> chunks_;
  size_t next_chunk_ = 0;
  PerParam<EventPtr> saved_;
  PerParam<int64_t> slots_;
  int64_t counted_ = 0;
  Buffer squares_;
  Buffer exact_squares_;  // In reproducible mode.
  ParamSet started_;      // The first round of a window overwrites, which saves a pass to zero.
  ParamSet unaveraged_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_GRADIENTS_GRADIENT_SHARDS_H_
