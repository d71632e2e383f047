#include "zero/weights/gathered_units.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/base/status_macros.h"

namespace shardline {

GatheredUnits::GatheredUnits(const Context& context, GatherLauncher& launcher)
    : context_(context),
      launcher_(launcher),
      slots_(context.layout, Placement(context.layout, 0)),
      copies_(context.layout.units().size() + 2 * context.layout.size()) {}

Item GatheredUnits::SingleOf(ParamId id) const {
  const int unit = context_.layout[id].unit;
  const bool as_unit = IsKept(unit) || IsHeld(unit) || ParamsOf(unit).size() == 1;
  return as_unit ? unit : units() + static_cast<int>(id);
}

std::span<const ParamId> GatheredUnits::ParamsOf(Item item) const {
  if (item < units()) return context_.layout.units()[item].params;
  return std::span(context_.layout.ids()).subspan((item - units()) % params(), 1);
}

int64_t GatheredUnits::BytesOf(Item item) const {
  const Layout& layout = context_.layout;
  return item < units() ? layout.units()[item].bytes : layout.WholeBytes(ParamsOf(item).front());
}

absl::StatusOr<Buffer> GatheredUnits::AllocateFor(Item item, MemoryCategory category) const {
  return context_.ledger.Allocate(category, BytesOf(item),
                                  Describe(context_.layout, ParamsOf(item)));
}

void GatheredUnits::FreeUnneeded(const Placement& placement) {
  const Layout& layout = context_.layout;
  EndKeeping();
  DropIdle();
  for (int unit = 0; unit < units(); ++unit) {
    if (!IsKept(unit) || placement.Keeps(layout, layout.units()[unit])) continue;
    Drop(unit);
    context_.compute.WaitFor(context_.gather);
    copies_[unit].own = {};
  }
  context_.compute.WaitFor(context_.gather);
  if (GatherSlots(layout, placement).bytes() != memory_.size()) memory_ = {};
}

void GatheredUnits::FreeAll() {
  EndKeeping();
  for (Item item = 0; item < std::ssize(copies_); ++item) Drop(item);
  context_.compute.WaitFor(context_.gather);
  for (Copy& copy : copies_) copy.own = {};
  memory_ = {};
  free_slots_.clear();
}

absl::Status GatheredUnits::AllocateNeeded(const Placement& placement) {
  const Layout& layout = context_.layout;
  free_slots_.clear();
  for (int unit = 0; unit < units(); ++unit) {
    if (IsKept(unit) || !placement.Keeps(layout, layout.units()[unit])) continue;
    SHARDLINE_ASSIGN_OR_RETURN(copies_[unit].own,
                               AllocateFor(unit, MemoryCategory::kGatheredWeights));
  }
  slots_ = GatherSlots(layout, placement);
  if (!memory_ && slots_.count > 0) {
    SHARDLINE_ASSIGN_OR_RETURN(
        memory_, context_.ledger.Allocate(MemoryCategory::kGatheredWeights, slots_.bytes(),
                                          "gathered weights"));
  }
  free_slots_.resize(slots_.count);
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
  return absl::OkStatus();
}

absl::Status GatheredUnits::KeepWithin(int64_t bytes) {
  DropIdle();
  for (int unit = 0; unit < units(); ++unit) {
    if (IsKept(unit) || BytesOf(unit) > bytes) continue;
    bytes -= BytesOf(unit);
    SHARDLINE_ASSIGN_OR_RETURN(copies_[unit].own, AllocateFor(unit, MemoryCategory::kCopies));
    kept_for_now_.push_back(unit);
  }
  return absl::OkStatus();
}

void GatheredUnits::EndKeeping() {
  if (kept_for_now_.empty()) return;
  for (const Item unit : kept_for_now_) Drop(unit);
  context_.compute.WaitFor(context_.gather);
  for (const Item unit : std::exchange(kept_for_now_, {})) copies_[unit].own = {};
}

bool GatheredUnits::HasAll() const {
  return std::all_of(copies_.begin(), copies_.begin() + units(),
                     [](const Copy& copy) { return copy.own && copy.buffer; });
}

void GatheredUnits::MakeRoomFor(Item item) {
  if (!free_slots_.empty() || IsKept(item) || (Has(item) && !IsHeld(item))) return;
  const auto idle = std::ranges::find_if(passing_, [&](Item other) { return !IsHeld(other); });
  if (idle != passing_.end()) Drop(*idle);
}

absl::StatusOr<GatheredUnits::Copy> GatheredUnits::Reserve(Item item) {
  if (IsKept(item) && !Has(item)) return Copy{copies_[item].own, copies_[item].own};
  if (free_slots_.empty() || BytesOf(item) > slots_.slot_bytes) {
    SHARDLINE_ASSIGN_OR_RETURN(Buffer extra, AllocateFor(item, MemoryCategory::kCopies));
    return Copy{std::move(extra)};
  }
  const int slot = free_slots_.back();
  free_slots_.pop_back();
  return Copy{.buffer = memory_.Slice(slot * slots_.slot_bytes, BytesOf(item)), .slot = slot};
}

absl::Status GatheredUnits::Launch(Item item) {
  if (Has(item) && !IsHeld(item)) Drop(item);
  SHARDLINE_ASSIGN_OR_RETURN(Copy copy, Reserve(item));
  copy.ready = launcher_.Launch(ParamsOf(item), copy.buffer, IsExact(item));
  bytes_ += copy.buffer.size();
  peak_bytes_ = std::max(peak_bytes_, bytes_);
  if (Has(item)) {
    Free(copy);
  } else {
    if (!copy.own) passing_.push_back(item);
    copies_[item] = std::move(copy);
  }
  return absl::OkStatus();
}

void GatheredUnits::Wait(Item item) { context_.compute.Wait(copies_[item].ready); }

Buffer GatheredUnits::Find(Item item, ParamId id) const {
  const Layout& layout = context_.layout;
  return copies_[item].buffer.Slice(item < units() ? layout[id].offset_in_unit : 0,
                                    layout.WholeBytes(id));
}

void GatheredUnits::Free(Copy& copy) {
  if (copy.slot < 0 && !copy.own) {
    context_.compute.Wait(copy.ready);
  } else if (context_.options.poison_released()) {
    context_.gather.WaitFor(context_.compute);
    context_.kernels.Fill(context_.gather, copy.buffer.data(), 0xFF, copy.buffer.size());
  }
  if (copy.slot >= 0) free_slots_.push_back(std::exchange(copy.slot, -1));
  bytes_ -= std::exchange(copy.buffer, {}).size();
}

void GatheredUnits::Drop(Item item) {
  if (!Has(item)) return;
  std::erase(passing_, item);
  Free(copies_[item]);
}

void GatheredUnits::DropIdle(absl::FunctionRef<bool(Item)> wanted) {
  for (size_t i = passing_.size(); i-- > 0;) {
    if (!IsHeld(passing_[i]) && !wanted(passing_[i])) Drop(passing_[i]);
  }
}

void GatheredUnits::Invalidate(std::span<const ParamId> ids) {
  for (const ParamId id : ids) {
    if (!context_.layout[id].sharded) continue;
    Drop(context_.layout[id].unit);
    Drop(units() + static_cast<int>(id));
    Drop(ExactOf(id));
  }
}

void GatheredUnits::Overwrite(ParamId id, const Buffer& whole) {
  Drop(ExactOf(id));
  std::vector<Buffer> copies;
  for (const Item item : {context_.layout[id].unit, units() + static_cast<int>(id)}) {
    if (Has(item)) copies.push_back(Find(item, id));
  }
  launcher_.Overwrite(id, whole, copies);
}

}  // namespace shardline
