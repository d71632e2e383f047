#include "zero/state/activations.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <utility>

#include "absl/memory/memory.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "zero/state/buffer_table.h"

namespace shardline {

absl::StatusOr<std::unique_ptr<Activations>> Activations::Create(const Context& context) {
  auto activations = absl::WrapUnique(new Activations(context));
  if (activations->tier() != Tier::DEVICE) {
    SHARDLINE_ASSIGN_OR_RETURN(activations->stream_, context.device.CreateStream());
  }
  return activations;
}

Activations::~Activations() {
  if (stream_ == nullptr) return;
  context_.compute.WaitFor(*stream_);
  stream_->Synchronize().IgnoreError();
  context_.tiers.activations().mover->Synchronize();
}

int64_t Activations::TakeOfferedBytes() { return std::exchange(offered_, 0); }

// Sizes are rounded up by an eighth at most, so that rooms are reused when shapes vary.
absl::StatusOr<Activations::Storage> Activations::TakeStorage(int64_t bytes) {
  const auto unit = static_cast<int64_t>(std::bit_floor<uint64_t>(bytes) / 8);
  Storage storage = {RoundUp(bytes, std::max(unit, kPageBytes))};
  if (const auto fit = free_.lower_bound(storage.bytes); fit != free_.end()) {
    return std::move(free_.extract(fit).mapped());
  }
  if (!free_.empty()) {  // The new room replaces one that shapes have outgrown.
    SHARDLINE_RETURN_IF_ERROR(stream_->Synchronize());
    context_.tiers.activations().mover->Synchronize();
    const Storage old = std::move(free_.extract(std::prev(free_.end())).mapped());
    if (old.region != nullptr) {
      SHARDLINE_RETURN_IF_ERROR(context_.tiers.activations().disk->Discard(*old.region));
    }
  }
  if (tier() == Tier::DISK) {
    SHARDLINE_ASSIGN_OR_RETURN(
        storage.region, context_.tiers.activations().disk->Add("an activation", storage.bytes));
  } else {
    SHARDLINE_ASSIGN_OR_RETURN(
        storage.memory, AllocateIn(BufferTable::MemoryKind::kPinned, context_,
                                   MemoryCategory::kActivations, storage.bytes, "activations"));
  }
  return storage;
}

// Offload and Reload order their copies alike:
// 1. `stream_` waits for the compute stream, which produces the value, or may still be using the
//    memory that a reload fills.
// 2. `stream_` copies while the compute stream goes on. The entry holds the device's buffer, so
//    that the caller's allocator cannot reuse it meanwhile.
// 3. FinishCopy makes the compute stream wait for the copy, and only then lets go of the buffer.
// All copies are on one stream, so a reload follows its offload without an event.
absl::StatusOr<std::optional<Activations::Ticket>> Activations::Offload(const Buffer& value) {
  if (stream_ == nullptr || value.size() == 0) return std::nullopt;
  if (std::exchange(offered_, offered_ + value.size()) >= quota_) return std::nullopt;
  SHARDLINE_ASSIGN_OR_RETURN(Storage storage, TakeStorage(value.size()));
  const Location stored = {tier(), value.size(), storage.memory.data(), storage.region.get()};
  stream_->WaitFor(context_.compute);
  context_.tiers.activations().mover->Save(*stream_, value.data(), stored);
  const auto ticket = static_cast<Ticket>(++tickets_);
  entries_[ticket] = {std::move(storage), stored, context_.device.Adopt(value), stream_->Record()};
  return ticket;
}

absl::StatusOr<Activations::Entry*> Activations::Find(Ticket ticket) {
  const auto found = entries_.find(ticket);
  if (found != entries_.end()) return &found->second;
  return absl::FailedPreconditionError("the activation has been freed");
}

void Activations::FinishCopy(Entry& entry) const {
  if (entry.copied != nullptr) context_.compute.Wait(std::exchange(entry.copied, nullptr));
  entry.held = {};
}

absl::Status Activations::Reload(Ticket ticket, const Buffer& to) {
  SHARDLINE_ASSIGN_OR_RETURN(Entry* const entry, Find(ticket));
  if (to.size() != entry->stored.bytes) {
    return absl::InvalidArgumentError("an activation is reloaded with another size");
  }
  FinishCopy(*entry);
  stream_->WaitFor(context_.compute);
  context_.tiers.activations().mover->Load(*stream_, entry->stored, to.data());
  entry->held = context_.device.Adopt(to);
  entry->copied = stream_->Record();
  return absl::OkStatus();
}

absl::Status Activations::Wait(Ticket ticket) {
  SHARDLINE_ASSIGN_OR_RETURN(Entry* const entry, Find(ticket));
  FinishCopy(*entry);
  return context_.compute.status();
}

// The room's next user is behind this one on the stream.
void Activations::Free(Ticket ticket) {
  if (auto node = entries_.extract(ticket)) {
    FinishCopy(node.mapped());
    free_.emplace(node.mapped().storage.bytes, std::move(node.mapped().storage));
  }
}

}  // namespace shardline
