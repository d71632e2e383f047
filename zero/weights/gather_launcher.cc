#include "zero/weights/gather_launcher.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "zero/layout/arena_size.h"

namespace shardline {
namespace {

// A weight is ready only when its whole launch is, so groups stop growing here.
constexpr int64_t kGroupBytes = 16 * kMiB;

}  // namespace

absl::Status GatherLauncher::Allocate() {
  const Layout& layout = context_.layout;
  const int64_t all = ArenaSize(layout, INT64_MAX, ParamSet(layout.size())).bytes;
  const bool packs = context_.options.planner().prefetches() && !context_.group.one_order;
  if (!packs || layout.owners() == 1 || all == 0) return absl::OkStatus();
  SHARDLINE_ASSIGN_OR_RETURN(
      packed_, context_.ledger.Allocate(MemoryCategory::kStaging, std::min(Sizes::kFusedBytes, all),
                                        "fused gathers"));
  return absl::OkStatus();
}

size_t GatherLauncher::CountTogether(std::span<const ParamId> ids) const {
  size_t count = 0;
  for (int64_t bytes = 0; count < ids.size(); ++count) {
    const int64_t next = context_.layout.WholeBytes(ids[count]);
    if (context_.group.one_order ? bytes >= kGroupBytes : bytes + next > packed_.size()) break;
    bytes += next;
  }
  return std::max<size_t>(count, 1);
}

void GatherLauncher::Launch(std::span<const Part> parts) const {
  if (context_.layout.alone()) return;
  if (packed_ && parts.size() > 1) return LaunchPacked(parts);
  std::vector<Collective> calls;
  calls.reserve(parts.size());
  for (const auto& [id, shard, whole] : parts) {
    calls.push_back({.kind = Collective::Kind::kAllGather,
                     .label = absl::StrCat("the gather of '", context_.layout[id].name, "'"),
                     .send = shard,
                     .receive = whole,
                     .bytes = context_.layout[id].shard_bytes()});
  }
  context_.group.gather->LaunchTogether(context_.gather, std::move(calls));
}

void GatherLauncher::LaunchPacked(std::span<const Part> parts) const {
  const Layout& layout = context_.layout;
  std::string label = "the gather of";  // With every name, since the ranks compare it.
  int64_t row = 0;
  for (const Part& part : parts) {
    absl::StrAppend(&label, row == 0 ? " '" : ", '", layout[part.id].name, "'");
    row += layout[part.id].shard_bytes();
  }
  char* own = packed_.data() + layout.owner() * row;
  int64_t column = 0;
  for (const Part& part : parts) {
    context_.kernels.Copy(context_.gather, part.shard, own + column, layout[part.id].shard_bytes());
    column += layout[part.id].shard_bytes();
  }
  context_.group.gather->Launch(context_.gather, {.kind = Collective::Kind::kAllGather,
                                                  .label = label,
                                                  .send = own,
                                                  .receive = packed_.data(),
                                                  .bytes = row});
  column = 0;
  for (const Part& part : parts) {
    const int64_t bytes = layout[part.id].shard_bytes();
    for (int owner = 0; owner < layout.owners(); ++owner) {
      context_.kernels.Copy(context_.gather, packed_.data() + owner * row + column,
                            part.whole + owner * bytes, bytes);
    }
    column += bytes;
  }
}

}  // namespace shardline
