#include "zero/memory/ledger.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/math.h"
#include "zero/layout/format_bytes.h"

namespace shardline {
namespace {

int64_t Charged(const MemoryUsage& held) { return held.total() - held[MemoryCategory::kCopies]; }

}  // namespace

absl::StatusOr<Buffer> Ledger::Allocate(MemoryCategory category, int64_t bytes,
                                        std::string_view purpose) {
  const auto allocate = [&](int64_t size, std::string_view name) {
    return device_.Allocate(size, name);
  };
  return Allocate(category, bytes, purpose, {allocate});
}

absl::StatusOr<Buffer> Ledger::Allocate(MemoryCategory category, int64_t bytes,
                                        std::string_view purpose, const Source& source) {
  const Memory memory = device_.is_host() ? Memory::kDevice : source.memory;
  const int64_t charge = CeilDiv(bytes, source.sharers);
  const auto out_of_memory = [&](const auto&... cause) {
    return absl::ResourceExhaustedError(absl::StrCat("out of memory for ", FormatBytes(bytes),
                                                     " of ", purpose, ". ",
                                                     Describe(memory, category, charge), cause...));
  };
  const Limit& limit = budget_[memory];
  if (category != MemoryCategory::kCopies && charge > limit.bytes - Charged(held()[memory])) {
    return out_of_memory("\nThe limit is ", FormatBytes(limit.bytes), ", from ", limit.source);
  }
  absl::StatusOr<Buffer> buffer = source.allocate(bytes, purpose);
  if (absl::IsResourceExhausted(buffer.status())) {
    return out_of_memory("\nThe allocator said: ", buffer.status().message());
  }
  if (!buffer.ok()) return buffer;
  {
    const absl::MutexLock lock(&totals_->mutex);
    totals_->held[memory][category] += charge;
    totals_->peaks[memory] = std::max(totals_->peaks[memory], Charged(totals_->held[memory]));
  }
  return buffer->OnRelease([totals = totals_, memory, category, charge](const Buffer& /*memory*/) {
    const absl::MutexLock lock(&totals->mutex);
    totals->held[memory][category] -= charge;
  });
}

PerMemory<int64_t> Ledger::peaks() const {
  const absl::MutexLock lock(&totals_->mutex);
  return totals_->peaks;
}

PerMemory<MemoryUsage> Ledger::held() const {
  const absl::MutexLock lock(&totals_->mutex);
  return totals_->held;
}

std::string Ledger::Describe(Memory memory, MemoryCategory wanted, int64_t wanted_bytes) const {
  const MemoryUsage usage = held()[memory];
  MemoryUsage needed = usage;
  needed[wanted] += wanted_bytes;
  return absl::StrCat("On rank ", job_rank_, memory == Memory::kHost ? "'s host" : "",
                      " Shardline holds ", usage.Describe(), ". To hold less, ",
                      BestRemedy(layout_, needed, device_.is_host() ? Memory::kHost : memory), ".");
}

}  // namespace shardline
