#include "zero/weights/init_store.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

using Kind = Collective::Kind;

constexpr int64_t kBlockBytes = kMiB;
constexpr int64_t kStagingBytes = 8 * kBlockBytes;

}  // namespace

int64_t InitStore::Weight::Owned(int rank) const {
  return std::clamp<int64_t>(bytes - rank * shard_bytes, 0, shard_bytes);
}

InitStore::InitStore(std::unique_ptr<Channel> channel, FailGroup fail, std::unique_ptr<Io> io)
    : channel_(std::move(channel)), fail_(std::move(fail)), io_(std::move(io)) {}

absl::StatusOr<std::unique_ptr<InitStore>> InitStore::Create(std::unique_ptr<Channel> channel,
                                                             FailGroup fail, Disk disk) {
  auto store =
      absl::WrapUnique(new InitStore(std::move(channel), std::move(fail), std::move(disk.io)));
  if (store->io_ != nullptr) {
    SHARDLINE_RETURN_IF_ERROR(store->FailGroupOnError(store->OpenSwapFile(disk.directory)));
  }
  SHARDLINE_RETURN_IF_ERROR(store->channel_->Run({.label = "the start of zero.Init"}));
  return store;
}

absl::Status InitStore::OpenSwapFile(const std::string& directory) {
  SHARDLINE_ASSIGN_OR_RETURN(
      file_,
      SwapFile::Create(*io_, directory, channel_->job_rank(channel_->rank()), kBlockBytes, fail_));
  SHARDLINE_ASSIGN_OR_RETURN(staging_, allocator_.Allocate(kStagingBytes, "writes to the disk"));
  return absl::OkStatus();
}

absl::Status InitStore::FailGroupOnError(const absl::Status& status) {
  return status.ok() ? status : fail_(status);
}

absl::StatusOr<InitStore::Weight> InitStore::AllocateShard(std::string label, int64_t bytes) {
  Weight weight = {
      .label = std::move(label), .bytes = bytes, .shard_bytes = CeilDiv(bytes, channel_->size())};
  weight.on_disk = file_ != nullptr && weight.shard_bytes >= kPageBytes;
  if (weight.on_disk) weight.shard_bytes = RoundUp(weight.shard_bytes, kPageBytes);
  const int64_t owned = weight.Owned(channel_->rank());
  if (!weight.on_disk) {
    SHARDLINE_ASSIGN_OR_RETURN(weight.memory, allocator_.Allocate(owned, weight.label));
  } else if (owned > 0) {
    SHARDLINE_ASSIGN_OR_RETURN(weight.region, file_->Add(weight.label, owned));
  }
  return weight;
}

absl::Status InitStore::Write(int64_t number, const std::string& name, const Buffer& whole) {
  if (!weights_.contains(number)) {
    absl::StatusOr<Weight> placed =
        AllocateShard(absl::StrCat(name, ", weight ", number, " of zero.Init"), whole.size());
    SHARDLINE_RETURN_IF_ERROR(FailGroupOnError(placed.status()));
    weights_.emplace(number, *std::move(placed));
  }
  const Weight& weight = weights_.at(number);
  if (whole.size() != weight.bytes) {
    return absl::InvalidArgumentError(
        absl::StrCat(weight.label, ", needs ", weight.bytes, " bytes, not ", whole.size()));
  }
  return weight.on_disk ? ScatterToDisk(weight, whole) : Scatter(weight, whole, 0, weight.memory);
}

// Moves what every shard has from `begin` on: all of it, or for the disk a staging buffer's worth.
absl::Status InitStore::Scatter(const Weight& weight, const Buffer& whole, int64_t begin,
                                const Buffer& to) {
  const int64_t most = weight.on_disk ? kStagingBytes : weight.shard_bytes;
  std::vector<Piece> pieces(channel_->size());
  for (int rank = 0; rank < channel_->size(); ++rank) {
    const int64_t bytes = std::min(weight.Owned(rank) - begin, most);
    if (bytes > 0) pieces[rank] = Piece(whole.data() + rank * weight.shard_bytes + begin, bytes);
  }
  return channel_->Run({.kind = Kind::kScatter,
                        .label = absl::StrCat("the storing of ", weight.label),
                        .receive = to.data(),
                        .bytes = to.size(),
                        .sends = std::move(pieces)});
}

absl::Status InitStore::ScatterToDisk(const Weight& weight, const Buffer& whole) {
  for (int64_t begin = 0; begin < weight.shard_bytes; begin += kStagingBytes) {
    const int64_t bytes =
        std::clamp<int64_t>(weight.Owned(channel_->rank()) - begin, 0, kStagingBytes);
    SHARDLINE_RETURN_IF_ERROR(Scatter(weight, whole, begin, staging_.Slice(0, bytes)));
    if (bytes == 0) continue;
    const SwapFile::Transfer transfer = {weight.region.get(), begin, bytes, staging_};
    SHARDLINE_RETURN_IF_ERROR(file_->Write({&transfer, 1}));
  }
  // So that no rank reports success when another's disk has failed.
  return channel_->Run({.label = absl::StrCat("the end of the storing of ", weight.label)});
}

// Returns room for all shards, with this rank's in its place.
absl::StatusOr<Buffer> InitStore::ReadOwnShard(const Weight& weight) {
  const int64_t padded = weight.shard_bytes * channel_->size();
  // Of the allocator's memory, only the large pieces start at a page.
  SHARDLINE_ASSIGN_OR_RETURN(Buffer whole, weight.on_disk && padded < kHugePageBytes
                                               ? MapMemory(padded, -1, 0, weight.label)
                                               : allocator_.Allocate(padded, weight.label));
  const Buffer own = whole.Slice(channel_->rank() * weight.shard_bytes, weight.shard_bytes);
  if (weight.region != nullptr) {
    const SwapFile::Transfer transfer = {weight.region.get(), 0, weight.region->bytes, own};
    SHARDLINE_RETURN_IF_ERROR(file_->Read({&transfer, 1}));
  } else if (weight.memory) {
    std::memcpy(own.data(), weight.memory.data(), weight.memory.size());
  }
  return whole;
}

absl::StatusOr<Buffer> InitStore::Read(int64_t number) {
  const auto found = weights_.find(number);
  if (found == weights_.end()) {
    return FailGroupOnError(
        absl::NotFoundError(absl::StrCat("rank ", channel_->job_rank(channel_->rank()),
                                         " has no weight ", number, " of zero.Init")));
  }
  const Weight& weight = found->second;
  const absl::StatusOr<Buffer> whole = ReadOwnShard(weight);
  SHARDLINE_RETURN_IF_ERROR(FailGroupOnError(whole.status()));
  SHARDLINE_RETURN_IF_ERROR(
      channel_->Run({.kind = Kind::kAllGather,
                     .label = absl::StrCat("the gather of ", weight.label),
                     .send = whole->data() + channel_->rank() * weight.shard_bytes,
                     .receive = whole->data(),
                     .bytes = weight.shard_bytes}));
  return whole->Slice(0, weight.bytes);
}

absl::Status InitStore::Drop(int64_t number) {
  const auto node = weights_.extract(number);
  if (node.empty() || node.mapped().region == nullptr) return absl::OkStatus();
  return file_->Discard(*node.mapped().region);
}

std::vector<std::string> InitStore::TakeNotices() {
  return io_ == nullptr ? std::vector<std::string>() : io_->TakeNotices();
}

int64_t InitStore::bytes_in_memory() const {
  int64_t total = 0;
  for (const auto& [number, weight] : weights_) total += weight.memory.size();
  return total;
}

int64_t InitStore::bytes_on_disk() const {
  int64_t total = 0;
  for (const auto& [number, weight] : weights_) {
    if (weight.region != nullptr) total += weight.region->bytes;
  }
  return total;
}

}  // namespace shardline
