#include "zero/weights/gather_launcher.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"

namespace shardline {

absl::Status GatherLauncher::Allocate() {
  if (const int64_t bytes = Sizes::PackedBytes(context_.layout, context_.device.is_host())) {
    SHARDLINE_ASSIGN_OR_RETURN(
        packed_, context_.ledger.Allocate(MemoryCategory::kStaging, bytes, "small gathers"));
  }
  if (const int64_t bytes = Sizes::SymmetricBytes(context_.options, context_.layout)) {
    SHARDLINE_ASSIGN_OR_RETURN(symmetric_,
                               AllocateIn(BufferTable::MemoryKind::kSymmetric, context_,
                                          MemoryCategory::kStaging, bytes, "gathered weights"));
  }
  return absl::OkStatus();
}

// 1. The gather stream waits for the compute stream, which may still be reading what `to` held, or
//    writing a shard.
// 2. If the host is still updating a shard, the gather stream and the mover wait for that.
// 3. The gather stream loads offloaded shards into their places, and runs the all-gather.
// 4. A gather into symmetric memory must have the same place on every rank, which `to` need not. So
//    it lands in a buffer of its own, and is copied from there.
EventPtr GatherLauncher::Launch(std::span<const ParamId> ids, const Buffer& to) {
  context_.gather.WaitFor(context_.compute);
  const bool staged = to.size() <= symmetric_.size();
  const std::vector<Batch> batches = Fetch(ids, staged ? symmetric_.data() : to.data());
  for (int domain = 0; domain < std::ssize(context_.layout.domains()); ++domain) {
    const Batch& batch = batches[domain];
    if (batch.ids.empty() || context_.layout.alone()) continue;
    Run(batch, *context_.shard_group(domain).gather, "the gather of ");
    for (size_t i = 0; i < batch.ids.size(); ++i) {
      secondary_.Keep(batch.ids[i], static_cast<char*>(batch.arrays[i].receive));
    }
  }
  if (!batches.back().ids.empty()) {
    Run(batches.back(), *context_.subgroups.secondary.gather, "the secondary gather of ");
  }
  if (staged) context_.kernels.Copy(context_.gather, symmetric_.data(), to.data(), to.size());
  return context_.gather.Record();
}

std::vector<GatherLauncher::Batch> GatherLauncher::Fetch(std::span<const ParamId> ids, char* to) {
  const Layout& layout = context_.layout;
  Mover& mover = *context_.tiers.weights().mover;
  std::vector<Batch> batches(layout.domains().size() + 1);
  std::vector<Mover::Move> moves;
  for (const ParamId id : ids) {
    char* whole = std::exchange(to, to + layout.WholeBytes(id));
    Batch& batch = secondary_.Has(id) ? batches.back() : batches[layout[id].domain];
    batch.ids.push_back(id);
    if (secondary_.Has(id)) {
      batch.arrays.push_back(secondary_.Fetch(id, whole));
      continue;
    }
    if (const EventPtr updated = std::exchange(updated_[id], nullptr)) {
      context_.gather.Wait(updated);
      mover.After(updated);
    }
    const bool offloaded = layout.weight_tier() != Tier::DEVICE || shards_.has_parked();
    char* own =
        offloaded ? whole + layout.owner(id) * layout[id].shard_bytes() : shards_[id].data();
    if (offloaded) moves.push_back({shards_.Locate(id), own});
    batch.arrays.push_back({own, whole, layout[id].shard_bytes()});
  }
  if (moves.empty()) return batches;
  const Ranges::Range range = context_.ranges.OnDevice(context_.gather, [&] {
    int64_t bytes = 0;
    for (const Mover::Move& move : moves) bytes += move.stored.bytes;
    return Ranges::Sized("fetch_weights", bytes, Describe(layout, ids));
  });
  mover.Load(context_.gather, moves);
  return batches;
}

void GatherLauncher::Run(const Batch& batch, Communicator& ranks, const char* what) const {
  const auto& [ids, arrays] = batch;
  const int owners = ranks.size();
  Arrays apart;
  Arrays small;
  int64_t row = 0;
  for (const Collective::Array& array : arrays) {
    const bool packs = array.bytes * owners <= Sizes::kLargestPacked &&
                       (row + array.bytes) * owners <= packed_.size();
    (packs ? small : apart).push_back(array);
    row += packs ? array.bytes : 0;
  }
  if (!small.empty()) {
    char* own = packed_.data() + ranks.rank() * row;
    apart.push_back({own, packed_.data(), row});
    for (const Collective::Array& array : small) {
      context_.kernels.Copy(context_.gather, array.send, own, array.bytes);
      own += array.bytes;
    }
  }
  ranks.Launch(context_.gather, {.kind = Collective::Kind::kAllGather,
                                 .label = absl::StrCat(what, Describe(context_.layout, ids)),
                                 .send = apart.front().send,
                                 .receive = apart.front().receive,
                                 .bytes = apart.front().bytes,
                                 .further = {apart.begin() + 1, apart.end()}});
  const char* column = packed_.data();
  for (const Collective::Array& array : small) {
    for (int owner = 0; owner < owners; ++owner) {
      context_.kernels.Copy(context_.gather, column + owner * row,
                            static_cast<char*>(array.receive) + owner * array.bytes, array.bytes);
    }
    column += array.bytes;
  }
}

}  // namespace shardline
