#include "zero/tiers/swap_file.h"

#include <algorithm>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "xxhash.h"
#include "zero/layout/format_bytes.h"

namespace shardline {
namespace {

constexpr uint64_t kNeverWritten = 0;

absl::Status SwapError(int job_rank, std::string_view task, const absl::Status& cause) {
  return absl::DataLossError(
      absl::StrCat("rank ", job_rank, " cannot ", task, ": ", cause.message()));
}

// Calls visit(memory, checksum) for each block.
template <typename Visit>
void ForEachBlock(const SwapFile::Transfer& transfer, Visit visit) {
  const int64_t block_bytes = transfer.region->block_bytes;
  for (int64_t at = 0; at < transfer.bytes; at += block_bytes) {
    visit(std::span(transfer.memory.data() + at, std::min(block_bytes, transfer.bytes - at)),
          transfer.region->checksums[(transfer.begin + at) / block_bytes]);
  }
}

uint64_t Checksum(std::span<const char> block) {
  return std::max<uint64_t>(XXH3_64bits(block.data(), block.size()), kNeverWritten + 1);
}

Buffer Pages(const SwapFile::Transfer& transfer) {
  return transfer.memory.Slice(0, RoundUp(transfer.bytes, kPageBytes));
}

}  // namespace

SwapFile::SwapFile(Io& io, std::shared_ptr<File> file, int job_rank, int64_t block_bytes,
                   FailGroup fail)
    : io_(io),
      file_(std::move(file)),
      job_rank_(job_rank),
      block_bytes_(block_bytes),
      fail_(std::move(fail)) {}

absl::StatusOr<std::unique_ptr<SwapFile>> SwapFile::Create(Io& io, const std::string& directory,
                                                           int job_rank, int64_t block_bytes,
                                                           FailGroup fail) {
  absl::StatusOr<std::shared_ptr<File>> file = io.CreateNameless(directory, "the swap file");
  if (!file.ok()) return SwapError(job_rank, "use its directory for offload", file.status());
  return absl::WrapUnique(
      new SwapFile(io, *std::move(file), job_rank, block_bytes, std::move(fail)));
}

absl::Status SwapFile::FailGroupOnError(std::string_view task, const absl::Status& cause) const {
  return cause.ok() ? cause : fail_(SwapError(job_rank_, task, cause));
}

absl::Status SwapFile::Reserve(int64_t bytes) {
  const int64_t lacking = used_ + bytes - reserved_;
  if (lacking <= 0) return absl::OkStatus();
  SHARDLINE_RETURN_IF_ERROR(FailGroupOnError(
      absl::StrCat("take ", FormatBytes(lacking), " of disk"), file_->Reserve(reserved_, lacking)));
  reserved_ += lacking;
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<SwapFile::Region>> SwapFile::Add(std::string label, int64_t bytes,
                                                                int64_t block_bytes) {
  if (block_bytes == 0) block_bytes = block_bytes_;
  const int64_t pages = RoundUp(bytes, kPageBytes);
  SHARDLINE_RETURN_IF_ERROR(Reserve(pages));
  used_ += pages;
  return std::make_unique<Region>(std::move(label), used_ - pages, bytes, block_bytes,
                                  std::vector(CeilDiv(bytes, block_bytes), kNeverWritten));
}

absl::Status SwapFile::Discard(const Region& region) {
  if (region.bytes == 0) return absl::OkStatus();
  return FailGroupOnError(absl::StrCat("free ", region.label),
                          file_->Discard(region.offset, RoundUp(region.bytes, kPageBytes)));
}

absl::Status SwapFile::Read(std::span<const Transfer> transfers) const {
  std::vector<EventPtr> reads;
  reads.reserve(transfers.size());
  for (const Transfer& transfer : transfers) {
    bool written = false;
    ForEachBlock(transfer, [&](std::span<char> /*block*/, uint64_t checksum) {
      written |= checksum != kNeverWritten;
    });
    const int64_t offset = transfer.region->offset + transfer.begin;
    reads.push_back(written ? io_.Read(file_, offset, Pages(transfer)) : nullptr);
  }
  absl::Status first;
  for (size_t i = 0; i < transfers.size(); ++i) {
    absl::Status status = reads[i] == nullptr ? absl::OkStatus() : reads[i]->Synchronize();
    if (status.ok()) status = Verify(transfers[i]);
    if (!status.ok()) {
      first.Update(FailGroupOnError(absl::StrCat("read ", transfers[i].region->label), status));
    }
  }
  return first;
}

absl::Status SwapFile::Verify(const Transfer& transfer) const {
  absl::Status status;
  ForEachBlock(transfer, [&](std::span<char> block, uint64_t checksum) {
    if (checksum == kNeverWritten) {
      std::ranges::fill(block, 0);
    } else if (status.ok() && Checksum(block) != checksum) {
      status = absl::DataLossError(absl::StrCat(
          "the block at offset ",
          transfer.region->offset + transfer.begin + (block.data() - transfer.memory.data()),
          " of ", file_->name(), " is damaged: its checksum is wrong"));
    }
  });
  return status;
}

absl::Status SwapFile::Write(std::span<const Transfer> transfers) const {
  std::vector<EventPtr> writes;
  writes.reserve(transfers.size());
  for (const Transfer& transfer : transfers) {
    ForEachBlock(transfer,
                 [](std::span<char> block, uint64_t& checksum) { checksum = Checksum(block); });
    writes.push_back(io_.Write(file_, transfer.region->offset + transfer.begin, Pages(transfer)));
  }
  absl::Status first;
  for (size_t i = 0; i < transfers.size(); ++i) {
    if (const absl::Status status = writes[i]->Synchronize(); !status.ok()) {
      first.Update(FailGroupOnError(absl::StrCat("write ", transfers[i].region->label), status));
    }
  }
  return first;
}

}  // namespace shardline
