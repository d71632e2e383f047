#include "zero/checkpoint/memory_store.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>

#include "absl/strings/str_cat.h"
#include "aio/future.h"
#include "aio/pinned_memory.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "zero/checkpoint/checkpoint_format.h"
#include "zero/checkpoint/memory_file.h"
#include "zero/checkpoint/mirrors.h"

namespace shardline {
namespace {

class FileInMemory final : public StoredFile {
 public:
  FileInMemory(std::shared_ptr<MemoryFile> memory, MemoryIndex::File place)
      : memory_(std::move(memory)), place_(std::move(place)) {}

  absl::StatusOr<int64_t> Size() const override { return place_.bytes(); }
  EventPtr Read(int64_t offset, Buffer to) override {
    return Future::Finished(memory_->Read(place_.offset() + offset, to));
  }

 private:
  const std::shared_ptr<MemoryFile> memory_;
  const MemoryIndex::File place_;
};

}  // namespace

absl::Status MemoryStore::Begin(const PieceMap& /*map*/, Device* device, Lockstep& ranks) {
  if (device == nullptr || device->is_host()) return absl::OkStatus();
  const auto pinned = AllocatePinned(device, kSliceBytes + kPageBytes, "a checkpoint's staging");
  pinned_ = pinned.value_or(Buffer());
  return ranks.Agree(pinned.status());
}

absl::Status MemoryStore::Finish(Manifest& manifest, const PieceMap& map, FillPiece fill,
                                 Lockstep& ranks) {
  const int rank = ranks.rank();
  SHARDLINE_ASSIGN_OR_RETURN(const std::string id, ranks.Broadcast(DrawSaveId()));
  Manifest::File file;
  file.set_name(ShardFileName(id, rank));
  const std::string header = MakeHeader(manifest, map, rank, file.name());
  file.set_header_bytes(std::ssize(header));
  file.set_header_checksum(ChecksumOf(header));
  SHARDLINE_ASSIGN_OR_RETURN(
      const Mirrors mirrors,
      Mirrors::Plan(target_.host, FileBytes(file, map, rank), storage_.staging_bytes, ranks));

  std::map<int, int64_t> offsets;
  int64_t end = 0;
  const auto add = [&](int of) {
    MemoryIndex::File& place = *index_.add_files();
    place.set_name(ShardFileName(id, of));
    place.set_offset(offsets[of] = end);
    place.set_bytes(mirrors.bytes(of));
    end = RoundUp(end + place.bytes(), kPageBytes) + kPageBytes;  // FillPiece may use that page.
  };
  add(rank);
  std::ranges::for_each(mirrors.sources(), add);

  const absl::StatusOr<Buffer> memory = target_.memory->Overwrite(end, storage_.account);
  SHARDLINE_RETURN_IF_ERROR(ranks.Agree(memory.status()));
  header.copy(memory->data(), header.size());
  const Buffer data = memory->Slice(std::ssize(header), mirrors.bytes(rank) - std::ssize(header));
  SHARDLINE_RETURN_IF_ERROR(ranks.Agree(Fill(manifest, map, fill, data, ranks)));
  const int64_t table = map.DataBytes(rank);
  file.set_table_checksum(ChecksumOf({data.data() + table, data.data() + data.size()}));

  SHARDLINE_RETURN_IF_ERROR(mirrors.Copy(
      [&](int of, int64_t at, int64_t bytes) { return memory->Slice(offsets[of] + at, bytes); },
      [](int, int64_t, const Buffer&) { return absl::OkStatus(); }, ranks));
  SHARDLINE_ASSIGN_OR_RETURN(std::string text, CompleteManifest(manifest, file, ranks));
  SHARDLINE_ASSIGN_OR_RETURN(*index_.mutable_manifest(), ranks.Broadcast(std::move(text)));
  index_.set_tag(target_.tag);
  return ranks.Agree(target_.memory->Commit(index_));
}

absl::Status MemoryStore::Fill(const Manifest& manifest, const PieceMap& map, FillPiece fill,
                               const Buffer& data, Lockstep& ranks) const {
  const int64_t total = map.DataBytes(ranks.rank());
  std::vector<uint64_t> table;
  int64_t filled = 0;
  for (const Manifest::Array& array : manifest.arrays()) {
    const int64_t bytes = map.PieceBytes(array, ranks.rank());
    for (int64_t at = 0; at < bytes; at += kSliceBytes) {
      const Buffer to = data.Slice(filled, std::min(bytes - at, kSliceBytes));
      SHARDLINE_RETURN_IF_ERROR(fill(array, at, pinned_ ? pinned_.Slice(0, to.size()) : to));
      if (pinned_) std::memcpy(to.data(), pinned_.data(), to.size());
      filled += to.size();
      for (int64_t block = std::ssize(table) * kChecksumBlockBytes;
           block < filled && std::min(block + kChecksumBlockBytes, total) <= filled;
           block += kChecksumBlockBytes) {
        const int64_t stop = std::min(block + kChecksumBlockBytes, total);
        table.push_back(ChecksumOf({data.data() + block, data.data() + stop}));
      }
      SHARDLINE_RETURN_IF_ERROR(ranks.Tick());
    }
  }
  std::copy_n(reinterpret_cast<const char*>(table.data()), TableBytes(total), data.data() + total);
  return absl::OkStatus();
}

absl::StatusOr<std::optional<CheckpointStore::Offer>> MemoryStore::Look() {
  index_ = target_.memory->ReadIndex().value_or(MemoryIndex());
  if (index_.tag() != target_.tag) return std::nullopt;
  return Offer{index_.tag(), index_.manifest()};
}

OpenStoredFile MemoryStore::FilesOf(const std::string& /*tag*/) {
  return [memory = target_.memory, files = index_.files()](
             const std::string& name) -> absl::StatusOr<std::shared_ptr<StoredFile>> {
    const auto found = std::ranges::find(files, name, &MemoryIndex::File::name);
    if (found == files.end()) return absl::NotFoundError(absl::StrCat("'", name, "' is not here"));
    return std::make_shared<FileInMemory>(memory, *found);
  };
}

}  // namespace shardline
