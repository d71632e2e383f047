#include "zero/weights/gather_launcher.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"
#include "zero/layout/gather_staging.h"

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
  if (const int64_t bytes = CodeStagingBytes(context_.layout)) {
    const auto kind = context_.options.symmetric_memory() ? BufferTable::MemoryKind::kSymmetric
                                                          : BufferTable::MemoryKind::kDevice;
    SHARDLINE_ASSIGN_OR_RETURN(
        codes_, AllocateIn(kind, context_, MemoryCategory::kStaging, bytes, "quantized gathers"));
  }
  return absl::OkStatus();
}

// 1. The gather stream waits for the compute stream, which may still be reading what `to` held, or
//    writing a shard.
// 2. If the host is still updating a shard, the gather stream and the mover wait for that.
// 3. The gather stream loads offloaded shards into their places, encodes, and runs the all-gather.
// 4. A gather into symmetric memory must have the same place on every rank, which `to` need not. So
//    it lands in a buffer of its own, and is copied from there.
// 5. The gather stream decodes, after which the next launch may use the staging buffers.
EventPtr GatherLauncher::Launch(std::span<const ParamId> ids, const Buffer& to, bool exact) {
  context_.gather.WaitFor(context_.compute);
  const bool staged = to.size() <= symmetric_.size() &&
                      !std::ranges::all_of(ids, [&](ParamId id) { return SendsCodes(id, exact); });
  auto [batches, encode, decode] =
      Prepare(ids, staged ? symmetric_.data() : to.data(), to.data(), exact);
  if (!encode.empty()) context_.kernels.Convert(context_.gather, std::move(encode));
  for (int domain = 0; domain < std::ssize(context_.layout.domains()); ++domain) {
    const Batch& batch = batches[domain];
    if (batch.ids.empty() || context_.layout.alone()) continue;
    Run(batch, *context_.shard_group(domain).gather,
        exact ? "the exact gather of " : "the gather of ");
    for (size_t i = 0; i < batch.ids.size() && !exact; ++i) {
      secondary_.Keep(batch.ids[i], static_cast<char*>(batch.arrays[i].receive));
    }
  }
  if (!batches.back().ids.empty()) {
    Run(batches.back(), *context_.subgroups.secondary.gather, "the secondary gather of ");
  }
  if (staged) context_.kernels.Copy(context_.gather, symmetric_.data(), to.data(), to.size());
  if (!decode.empty()) context_.kernels.Convert(context_.gather, std::move(decode));
  return context_.gather.Record();
}

void GatherLauncher::Overwrite(ParamId id, const Buffer& whole, std::span<const Buffer> copies) {
  const Param& param = context_.layout[id];
  Elements travelling = {whole.data(), param.dtype};
  if (IsCoded(param.gather_dtype) && (!copies.empty() || secondary_.Has(id))) {
    const Elements codes = {codes_.data(), param.gather_dtype};
    context_.kernels.Convert(context_.compute, {{travelling, codes, param.numel}});
    travelling = codes;
  }
  secondary_.Overwrite(id, static_cast<const char*>(travelling.data));
  for (const Buffer& copy : copies) {
    if (IsCoded(travelling.dtype)) {
      context_.kernels.Convert(context_.compute,
                               {{travelling, {copy.data(), param.dtype}, param.numel}});
    } else {
      context_.kernels.Copy(context_.compute, whole.data(), copy.data(), whole.size());
    }
  }
}

GatherLauncher::Work GatherLauncher::Prepare(std::span<const ParamId> ids, char* landing, char* to,
                                             bool exact) {
  const Layout& layout = context_.layout;
  Mover& mover = *context_.tiers.weights().mover;
  Work work;
  work.batches.resize(layout.domains().size() + 1);
  std::vector<Mover::Move> moves;
  char* next_codes = codes_.data();
  for (const ParamId id : ids) {
    const Param& param = layout[id];
    char* whole = std::exchange(landing, landing + layout.WholeBytes(id));
    const Elements place = {std::exchange(to, to + layout.WholeBytes(id)), param.dtype};
    char* codes = nullptr;
    if (SendsCodes(id, exact)) {
      codes = std::exchange(next_codes, next_codes + TravellingBytes(layout, id));
      work.decode.push_back({{codes, param.gather_dtype}, place, param.numel});
    }
    const bool is_secondary = !exact && secondary_.Has(id);
    Batch& batch = is_secondary ? work.batches.back() : work.batches[param.domain];
    batch.ids.push_back(id);
    if (is_secondary) {
      batch.arrays.push_back(secondary_.Fetch(id, codes != nullptr ? codes : whole));
      continue;
    }
    if (const EventPtr updated = std::exchange(updated_[id], nullptr)) {
      context_.gather.Wait(updated);
      mover.After(updated);
    }
    const bool offloaded = layout.weight_tier() != Tier::DEVICE || shards_.has_parked();
    char* own = offloaded ? whole + layout.owner(id) * param.shard_bytes() : shards_[id].data();
    if (offloaded) moves.push_back({shards_.Locate(id), own});
    if (codes == nullptr) {
      batch.arrays.push_back({own, whole, param.shard_bytes()});
      continue;
    }
    char* own_codes = codes + layout.owner(id) * param.gather_bytes();
    // A shard's padding may hold anything, and must not reach the scale of its last block.
    if (const int64_t count = layout.Owned(id)) {
      work.encode.push_back({{own, param.dtype}, {own_codes, param.gather_dtype}, count});
    }
    batch.arrays.push_back({own_codes, codes, param.gather_bytes()});
  }
  if (moves.empty()) return work;
  const Ranges::Range range = context_.ranges.OnDevice(context_.gather, [&] {
    int64_t bytes = 0;
    for (const Mover::Move& move : moves) bytes += move.stored.bytes;
    return Ranges::Sized("fetch_weights", bytes, Describe(layout, ids));
  });
  mover.Load(context_.gather, moves);
  return work;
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
