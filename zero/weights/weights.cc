#include "zero/weights/weights.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "comm/collective/exchange.h"
#include "core/base/fingerprint.h"
#include "core/base/status_macros.h"

namespace shardline {

absl::StatusOr<std::unique_ptr<Weights>> Weights::Create(const Context& context) {
  auto weights = absl::WrapUnique(new Weights(context));
  SHARDLINE_RETURN_IF_ERROR(weights->whole_.Allocate());
  SHARDLINE_ASSIGN_OR_RETURN(weights->sharded_, context.layout.gathers()
                                                    ? MakeCopiedWeights(context)
                                                    : MakeSharedWeights(context));
  return weights;
}

bool Weights::NeedsGather(ParamId id) const {
  return context_.layout[id].sharded && !copies_.contains(id);
}

absl::Status Weights::Gather(ParamId id, Purpose purpose) {
  return NeedsGather(id) ? sharded_->Gather(id, purpose) : absl::OkStatus();
}

Buffer Weights::Destination(ParamId id, Purpose purpose) {
  if (NeedsGather(id)) return sharded_->Destination(id, purpose);
  return context_.layout[id].sharded ? copies_[id].buffer : whole_[id];
}

void Weights::Release(ParamId id, Purpose purpose) {
  if (NeedsGather(id)) sharded_->Release(id, purpose);
}

absl::StatusOr<Buffer> Weights::BeginWrite(ParamId id) {
  if (!context_.layout[id].sharded) return whole_[id];
  if (!copies_.contains(id)) {
    SHARDLINE_ASSIGN_OR_RETURN(
        const Buffer copy,
        context_.ledger.Allocate(MemoryCategory::kCopies, context_.layout.WholeBytes(id),
                                 absl::StrCat("a copy of '", context_.layout[id].name, "'")));
    SHARDLINE_RETURN_IF_ERROR(sharded_->Gather(id, Purpose::kWrite));
    sharded_->Wait(id, Purpose::kWrite);
    context_.kernels.Copy(context_.compute, sharded_->Destination(id, Purpose::kWrite).data(),
                          copy.data(), copy.size());
    sharded_->Release(id, Purpose::kWrite);
    copies_[id].buffer = copy;
  }
  ++copies_[id].open_writes;
  return copies_[id].buffer;
}

void Weights::EndWrite(ParamId id, bool written) {
  const auto entry = copies_.find(id);
  if (entry == copies_.end()) return;
  PrivateCopy& copy = entry->second;
  copy.written |= written;
  if (written) written_.Add(id);
  if (--copy.open_writes > 0 || (copy.written && context_.layout.shares_weights())) return;
  if (copy.written) {
    sharded_->Overwrite(id, copy.buffer);
    StoreShard(context_.compute, id, copy.buffer);
  }
  copies_.erase(entry);
}

void Weights::StoreShard(Stream& stream, ParamId id, const Buffer& whole) {
  const Layout& layout = context_.layout;
  const Elements own = layout.OwnPart(id, {whole.data(), layout[id].dtype});
  context_.tiers.weights().mover->Save(stream, own.data, Shard(id));
}

void Weights::SetInitialValue(ParamId id, const Buffer& whole) {
  if (context_.layout[id].sharded) {
    StoreShard(context_.compute, id, whole);
  } else {
    context_.kernels.Copy(context_.compute, whole.data(), whole_[id].data(), whole.size());
  }
}

Location Weights::Shard(ParamId id) const {
  return context_.layout[id].sharded ? sharded_->Shard(id) : whole_.Shard(id);
}

Location Weights::Written(ParamId id) const {
  const Layout& layout = context_.layout;
  const auto copy = copies_.find(id);
  if (copy == copies_.end()) return Shard(id);
  const Elements own = layout.OwnPart(id, {copy->second.buffer.data(), layout[id].dtype});
  return {Tier::DEVICE, Shard(id).bytes, static_cast<char*>(own.data)};
}

absl::StatusOr<Buffer> Weights::WrittenShard(ParamId id) {
  const Layout& layout = context_.layout;
  SHARDLINE_ASSIGN_OR_RETURN(
      Buffer shard, context_.ledger.Allocate(MemoryCategory::kCopies, layout[id].shard_bytes(),
                                             absl::StrCat("a shard of '", layout[id].name, "'")));
  context_.tiers.weights().mover->Load(context_.compute, Written(id), shard.data());
  return shard;
}

std::optional<ParamId> Weights::AnyOpenWrite() const {
  for (const auto& [id, copy] : copies_) {
    if (copy.open_writes > 0) return id;
  }
  return std::nullopt;
}

uint64_t Weights::DigestOfWrites() const { return Fingerprint(std::as_bytes(written_.words())); }

absl::Status Weights::CheckWrites() {
  const size_t words = written_.words().size();
  SHARDLINE_ASSIGN_OR_RETURN(
      const std::vector<uint64_t> all,
      Exchange<uint64_t>(*context_.group.control, "the commit of writes", written_.words()));
  for (size_t i = words; i < all.size(); ++i) {
    const uint64_t differing = all[i] ^ all[i % words];
    if (differing == 0) continue;
    const int bit = std::countr_zero(differing);
    const bool first_wrote = ((all[i % words] >> bit) & 1) != 0;
    const int first = context_.group.control->job_rank(0);
    const int other = context_.group.control->job_rank(static_cast<int>(i / words));
    return absl::FailedPreconditionError(absl::StrCat(
        "'", context_.layout[static_cast<ParamId>(i % words * 64 + bit)].name,
        "' was written on rank ", first_wrote ? first : other, " but not on rank ",
        first_wrote ? other : first,
        ". Write it on every rank, or inside GatheredParameters with a modifier_rank"));
  }
  return absl::OkStatus();
}

void Weights::CommitWrites() {
  for (const auto& [id, copy] : copies_) StoreShard(context_.reduce, id, copy.buffer);
  context_.tiers.weights().mover->Finish(context_.reduce);
}

// 1. The owners all-gather the updated whole weights, behind the update on the reduce stream.
// 2. Readers of shared memory see other ranks' shards directly, so a barrier waits until every
//    owner has updated. Copied shards need none: an owner joins their gather only after its update.
// 3. The compute stream waits for the reduce stream. Gathers follow the compute stream, so they
//    wait too. The private copies can then go, since the compute stream is past their last read.
void Weights::Publish(std::span<const ParamId> updated) {
  std::vector<ParamId> whole;
  std::ranges::copy_if(updated, std::back_inserter(whole),
                       [&](ParamId id) { return !context_.layout[id].sharded; });
  whole_.Publish(whole);
  if (context_.layout.shares_weights()) {
    context_.shard_group().reduce->Launch(context_.reduce, {.label = "the end of the update"});
  }
  context_.compute.WaitFor(context_.reduce);
  copies_.clear();
  written_.Clear();
}

// Gives each weight the event that its next read waits for. For a copied shard that is this rank's
// own update, since the gather waits for the other owners. In shared memory there is no such
// gather:
// 1. The reduce stream waits for this rank's update of a run of weights. Runs save barriers.
// 2. A barrier waits for the other owners' updates of that run.
// 3. The event after the barrier makes the whole run readable.
EventPtr Weights::PublishLater(std::span<const ParamId> ids, std::span<const EventPtr> updated) {
  EventPtr readable;
  int64_t bytes = 0;
  for (size_t i = 0, first = 0; i < ids.size(); ++i) {
    readable = updated[i];
    if (context_.layout.shares_weights()) {
      // Readers need every owner's shard. Where the barriers go must not depend on the rank.
      bytes += context_.layout[ids[i]].shard_bytes();
      if (bytes < context_.sizes.chunk_bytes / 4 && i + 1 < ids.size()) continue;
      bytes = 0;
      context_.reduce.Wait(updated[i]);
      context_.shard_group().reduce->Launch(
          context_.reduce,
          {.label = absl::StrCat("the update of '", context_.layout[ids[i]].name, "'")});
      readable = context_.reduce.Record();
    }
    for (; first <= i; ++first) sharded_->SetUpdateEvent(ids[first], readable);
  }
  return readable;
}

}  // namespace shardline
