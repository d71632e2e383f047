#include "zero/checkpoint/piece_writer.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/memory/memory.h"
#include "aio/pinned_memory.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "zero/checkpoint/checkpoint_format.h"

namespace shardline {

absl::StatusOr<std::unique_ptr<PieceWriter>> PieceWriter::Create(Io& io, const std::string& path,
                                                                 int64_t ring_bytes,
                                                                 Device* device) {
  auto writer = absl::WrapUnique(new PieceWriter(io));
  writer->name_ = path.substr(path.rfind('/') + 1);
  const int64_t blocks = std::max<int64_t>(ring_bytes / kChunks / kChecksumBlockBytes - 2, 1);
  writer->chunk_bytes_ = blocks * kChecksumBlockBytes;
  const int64_t pitch = writer->chunk_bytes_ + kChecksumBlockBytes + kPageBytes;
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer ring,
                             AllocatePinned(device, kChunks * pitch, "a checkpoint's staging"));
  for (int i = 0; i < kChunks; ++i) writer->chunks_.push_back({ring.Slice(i * pitch, pitch), {}});
  SHARDLINE_ASSIGN_OR_RETURN(writer->file_, io.Open(path, File::Mode::kWrite, 0666));
  return writer;
}

absl::StatusOr<Manifest::File> PieceWriter::Write(const Manifest& manifest, const PieceMap& map,
                                                  FillPiece fill, Lockstep& ranks) {
  const std::string header = MakeHeader(manifest, map, ranks.rank(), name_);
  const int64_t data_bytes = map.DataBytes(ranks.rank());
  end_ = std::ssize(header);
  file_->Lengthen(0, end_ + data_bytes + TableBytes(data_bytes));
  SHARDLINE_RETURN_IF_ERROR(WriteBytes(io_, file_, 0, header));
  absl::Status status = Stream(manifest, map, fill, ranks);
  for (Chunk& chunk : chunks_) {
    if (chunk.written != nullptr) status.Update(chunk.written->Synchronize());
    status.Update(ranks.Tick());
  }
  SHARDLINE_RETURN_IF_ERROR(status);
  const std::span table(reinterpret_cast<const char*>(table_.data()), TableBytes(data_bytes));
  SHARDLINE_RETURN_IF_ERROR(WriteBytes(io_, file_, end_, table));
  SHARDLINE_RETURN_IF_ERROR(io_.Sync(std::move(file_))->Synchronize());

  Manifest::File file;
  file.set_name(name_);
  file.set_header_bytes(std::ssize(header));
  file.set_header_checksum(ChecksumOf(header));
  file.set_table_checksum(ChecksumOf(table));
  return file;
}

absl::Status PieceWriter::Stream(const Manifest& manifest, const PieceMap& map, FillPiece fill,
                                 Lockstep& ranks) {
  for (const Manifest::Array& array : manifest.arrays()) {
    const int64_t bytes = map.PieceBytes(array, ranks.rank());
    for (int64_t at = 0; at < bytes;) {
      const int64_t room = RoundUp(chunk_bytes_ - filled_, kChecksumBlockBytes);
      const int64_t slice = std::min({bytes - at, room, kSliceBytes});
      SHARDLINE_RETURN_IF_ERROR(fill(array, at, chunks_[0].memory.Slice(filled_, slice)));
      at += slice;
      filled_ += slice;
      Hash(std::min(chunk_bytes_, filled_ / kChecksumBlockBytes * kChecksumBlockBytes));
      if (filled_ >= chunk_bytes_) SHARDLINE_RETURN_IF_ERROR(Advance(chunk_bytes_));
      SHARDLINE_RETURN_IF_ERROR(ranks.Tick());
    }
  }
  Hash(filled_);
  return Advance(filled_);
}

void PieceWriter::Hash(int64_t until) {
  for (; hashed_ < until; hashed_ += kChecksumBlockBytes) {
    const auto bytes = static_cast<size_t>(std::min(kChecksumBlockBytes, until - hashed_));
    table_.push_back(ChecksumOf({chunks_[0].memory.data() + hashed_, bytes}));
  }
}

absl::Status PieceWriter::Advance(int64_t bytes) {
  const Buffer full = chunks_[0].memory;
  chunks_[0].written = io_.Write(file_, end_, full.Slice(0, bytes));
  end_ += bytes;
  std::rotate(chunks_.begin(), chunks_.begin() + 1, chunks_.end());
  if (const EventPtr written = std::exchange(chunks_[0].written, nullptr)) {
    SHARDLINE_RETURN_IF_ERROR(written->Synchronize());
  }
  filled_ -= bytes;
  hashed_ = 0;
  std::memcpy(chunks_[0].memory.data(), full.data() + bytes, filled_);
  if (file_->is_direct() || end_ - synced_ < kMostCachedBytes) return absl::OkStatus();
  synced_ = end_;
  return io_.Sync(file_)->Synchronize();
}

absl::Status WriteBytes(Io& io, std::shared_ptr<File> file, int64_t offset,
                        std::span<const char> bytes) {
  // The request may outlast its deadline, so it has a copy of its own.
  const auto copy = std::make_shared<std::string>(bytes.begin(), bytes.end());
  return io.Write(std::move(file), offset, {copy->data(), std::ssize(*copy), copy})->Synchronize();
}

}  // namespace shardline
