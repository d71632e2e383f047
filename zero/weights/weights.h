#ifndef SHARDLINE_ZERO_WEIGHTS_WEIGHTS_H_
#define SHARDLINE_ZERO_WEIGHTS_WEIGHTS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "core/device/buffer.h"
#include "zero/state/context.h"
#include "zero/weights/sharded_weights.h"
#include "zero/weights/whole_weights.h"

namespace shardline {

// All weights of a model, and the caller's writes to them.
//
// A whole weight is written in place. A sharded one is written through a private copy of its exact
// values, from which each owner then takes its shard. Where shards are in shared memory that has to
// wait for the next commit, since a slower rank may have yet to read the old value.
//
// A commit is part of each step, and WeightAccess::CommitWrites makes one without an update:
// 1. CheckWrites makes sure that all ranks wrote the same weights.
// 2. The caller makes the reduce stream wait for the compute stream and, with shared memory, pass
//    a collective. After that no rank is reading the old values.
// 3. CommitWrites stores this rank's part of each private copy, on the reduce stream.
// 4. Publish lets the compute stream go on once all owners have stored, and frees the copies.
class Weights {
 public:
  // Collective. Allocates the weights, which SetInitialValue then fills. `context` must outlive
  // them.
  static absl::StatusOr<std::unique_ptr<Weights>> Create(const Context& context);

  // Whether reading it takes the other ranks, or their shared memory.
  bool NeedsGather(ParamId id) const;

  // These have the meanings of WeightAccess's methods of the same names.
  absl::Status Gather(ParamId id, Purpose purpose);
  Buffer Destination(ParamId id, Purpose purpose);
  void Release(ParamId id, Purpose purpose);
  absl::StatusOr<Buffer> BeginWrite(ParamId id);
  void EndWrite(ParamId id, bool written);

  // Stores this rank's part of `whole` as the first value, on the compute stream.
  void SetInitialValue(ParamId id, const Buffer& whole);

  // This rank's shard, where the update writes it.
  Location Shard(ParamId id) const;
  // Where its values are, with the writes that are not yet committed.
  Location Written(ParamId id) const;
  // A copy of those on the device, for the compute stream.
  absl::StatusOr<Buffer> WrittenShard(ParamId id);

  // A sharded weight that is between BeginWrite and EndWrite, if there is one.
  std::optional<ParamId> AnyOpenWrite() const;
  // Collective. Fails if a sharded weight is written on some ranks but not on all.
  absl::Status CheckWrites();
  // Ranks that have the same digest would pass that check.
  uint64_t DigestOfWrites() const;
  bool has_private_copies() const { return !copies_.empty(); }
  // Queues the waiting writes on the reduce stream, which must be past every rank's last read.
  void CommitWrites();
  // Collective. After the update on the reduce stream, shows every rank the new values, and
  // orders the compute stream after that.
  void Publish(std::span<const ParamId> updated);

  // Collective. The same for sharded weights that the host is still updating, each until its event
  // in `updated`. Only reading one waits for it. Returns the event after which all can be read.
  EventPtr PublishLater(std::span<const ParamId> ids, std::span<const EventPtr> updated);

  // The sharded weights' storage and prefetch. Reads through it do not see private copies.
  ShardedWeights& sharded() { return *sharded_; }
  WholeWeights& whole() { return whole_; }

 private:
  struct PrivateCopy {
    Buffer buffer;
    int open_writes = 0;
    bool written = false;
  };

  explicit Weights(const Context& context)
      : context_(context), whole_(context), written_(context.layout.size()) {}

  void StoreShard(Stream& stream, ParamId id, const Buffer& whole);

  const Context& context_;
  WholeWeights whole_;
  std::unique_ptr<ShardedWeights> sharded_;
  std::map<ParamId, PrivateCopy> copies_;
  ParamSet written_;  // Since the last Publish.
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_WEIGHTS_WEIGHTS_H_
