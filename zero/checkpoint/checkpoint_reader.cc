#include "zero/checkpoint/checkpoint_reader.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <numeric>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/memory/memory.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "aio/pinned_memory.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "core/cpu/vector_ops.h"
#include "zero/checkpoint/checkpoint_format.h"
#include "zero/checkpoint/coded_arrays.h"

namespace shardline {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostOpenFiles = 64;
// That wait to be read. So many are at least a block, even if each is one byte.
constexpr size_t kMostExtents = kChecksumBlockBytes;
// That wait to be decoded. Their codes take 1 MiB.
constexpr int64_t kMostCodedBlocks = 16384;

absl::StatusOr<ArrayRegion> CheckedRegion(const Manifest::Array& array, const ArrayRegion& region,
                                          int64_t first, int64_t count) {
  ArrayRegion wanted = region.empty() ? WholeRegion(array.shape()) : region;
  if (!FitsShape(wanted, array.shape()) || first < 0 || count < 0 ||
      count > ElementsOf(wanted) - first) {
    return absl::InvalidArgumentError(absl::StrCat("'", array.key(), "' has no such region, or no ",
                                                   count, " elements of it from ", first, " on"));
  }
  return wanted;
}

// Decodes `run`, whose `stored` is its place among `codes`, into fp32 values at `to`.
void DecodeRun(DType dtype, const char* codes, const char* scales, const CommonRun& run, char* to) {
  static const VectorOps ops = SupportedVectorOps().front();
  alignas(kScaleBytes) std::array<char, kBlockElements + kScaleBytes> coded;
  std::array<float, kBlockElements> values;
  for (int64_t done = 0; done < run.count;) {
    const int64_t block = (run.stored + done) / kBlockElements;
    const int64_t within = (run.stored + done) % kBlockElements;
    const int64_t count = std::min(run.count - done, kBlockElements - within);
    std::memcpy(coded.data(), codes + block * kBlockElements, kBlockElements);
    std::memcpy(coded.data() + kBlockElements, scales + block * kScaleBytes, kScaleBytes);
    ops.convert({{coded.data(), dtype}, {values.data()}, kBlockElements});
    std::memcpy(to + (run.wanted + done) * sizeof(float), values.data() + within,
                count * sizeof(float));
    done += count;
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<CheckpointReader>> CheckpointReader::Create(
    std::string path, const std::string& manifest, OpenStoredFile open,
    const CheckpointStorage& storage) {
  auto reader = absl::WrapUnique(new CheckpointReader());
  Manifest& parsed = reader->manifest_;
  SHARDLINE_ASSIGN_OR_RETURN(parsed, DecodeManifest(manifest, fs::path(path) / kManifestName));
  SHARDLINE_ASSIGN_OR_RETURN(reader->map_, PieceMap::Create(parsed, parsed.files_size()));
  reader->path_ = std::move(path);
  reader->open_file_ = std::move(open);
  reader->version_ = VersionOf(manifest);
  int64_t bytes = 1;
  for (int place = 0; place < parsed.arrays_size(); ++place) {
    const Manifest::Array& array = parsed.arrays(place);
    reader->places_[array.key()] = place;
    bytes += ElementsOf(array) * ItemBytes(array);
  }
  reader->window_bytes_ =
      RoundUp(std::clamp<int64_t>(storage.staging_bytes / 4, 1, bytes), kChecksumBlockBytes);
  return reader;
}

void CheckpointReader::UseVerified(OpenStoredFile open) {
  open_file_ = std::move(open);
  open_.clear();
  is_verified_ = true;
}

int64_t CheckpointReader::FileBytes(int file) const {
  return shardline::FileBytes(manifest_.files(file), map_, file);
}

const Manifest::Array* CheckpointReader::array(std::string_view key) const {
  const auto found = places_.find(key);
  return found == places_.end() ? nullptr : &manifest_.arrays(found->second);
}

std::string CheckpointReader::PathOf(int file) const {
  return fs::path(path_) / manifest_.files(file).name();
}

absl::StatusOr<std::shared_ptr<StoredFile>> CheckpointReader::OpenFile(int file) {
  if (const auto found = open_.find(file); found != open_.end()) return found->second;
  if (open_.size() >= kMostOpenFiles) open_.erase(std::prev(open_.end()));
  SHARDLINE_ASSIGN_OR_RETURN(auto opened, open_file_(manifest_.files(file).name()));
  return open_[file] = opened;
}

absl::StatusOr<const CheckpointReader::Index*> CheckpointReader::IndexOf(int file) {
  if (const auto found = indices_.find(file); found != indices_.end()) return &found->second;
  const Manifest::File& expected = manifest_.files(file);
  const auto damaged = [&](const auto&... why) {
    return absl::DataLossError(absl::StrCat(
        "'", PathOf(file), "' is damaged, or belongs to another checkpoint: ", why...));
  };
  Index index = {{0}, {}};
  for (const Manifest::Array& array : manifest_.arrays()) {
    index.starts.push_back(index.starts.back() + map_.PieceBytes(array, file));
  }
  const int64_t table_start = expected.header_bytes() + index.starts.back();
  const int64_t table_bytes = TableBytes(index.starts.back());
  SHARDLINE_ASSIGN_OR_RETURN(const auto opened, OpenFile(file));
  SHARDLINE_ASSIGN_OR_RETURN(const int64_t size, opened->Size());
  if (size != table_start + table_bytes) {
    return damaged("it has ", size, " bytes, not ", table_start + table_bytes);
  }
  SHARDLINE_ASSIGN_OR_RETURN(const std::string header,
                             ReadStored(*opened, 0, expected.header_bytes()));
  if (ChecksumOf(header) != expected.header_checksum()) return damaged("its header is wrong");
  SHARDLINE_ASSIGN_OR_RETURN(const std::string table,
                             ReadStored(*opened, table_start, table_bytes));
  if (ChecksumOf(table) != expected.table_checksum()) return damaged("its checksums are wrong");
  index.table.resize(table.size() / sizeof(uint64_t));
  std::ranges::copy(table, reinterpret_cast<char*>(index.table.data()));
  return &(indices_[file] = std::move(index));
}

absl::Status CheckpointReader::Stream(
    int file, int64_t begin, int64_t end,
    absl::FunctionRef<absl::Status(std::span<const char>)> visit) {
  SHARDLINE_ASSIGN_OR_RETURN(const Index* index, IndexOf(file));
  SHARDLINE_ASSIGN_OR_RETURN(const auto opened, OpenFile(file));
  if (!windows_) {
    SHARDLINE_ASSIGN_OR_RETURN(windows_,
                               AllocateLocked(2 * window_bytes_, "a checkpoint's staging"));
  }
  const int64_t header = manifest_.files(file).header_bytes();
  const int64_t first = begin / kChecksumBlockBytes * kChecksumBlockBytes;
  const int64_t last = std::min(RoundUp(end, kChecksumBlockBytes), index->starts.back());
  const auto window = [&](int64_t at) {
    return windows_.Slice((at - first) % (2 * window_bytes_), std::min(window_bytes_, last - at));
  };
  const auto start = [&](int64_t at) {
    return at < last ? opened->Read(header + at, window(at)) : nullptr;
  };
  EventPtr next = start(first);
  const absl::Cleanup settle = [&] {
    if (next != nullptr) next->Synchronize().IgnoreError();
  };
  for (int64_t at = first; at < last; at += window_bytes_) {
    SHARDLINE_RETURN_IF_ERROR(std::exchange(next, start(at + window_bytes_))->Synchronize());
    const Buffer data = window(at);
    for (int64_t within = 0; within < data.size(); within += kChecksumBlockBytes) {
      const int64_t block = at + within;
      const std::span<const char> bytes(data.data() + within,
                                        std::min(kChecksumBlockBytes, last - block));
      if (ChecksumOf(bytes) != index->table[block / kChecksumBlockBytes]) {
        return absl::DataLossError(absl::StrCat("'", PathOf(file),
                                                "' is damaged: the block at offset ",
                                                header + block, " has the wrong checksum"));
      }
      const int64_t skipped = std::max<int64_t>(begin - block, 0);
      SHARDLINE_RETURN_IF_ERROR(
          visit(bytes.subspan(skipped, std::min(std::ssize(bytes), end - block) - skipped)));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckpointReader::VerifyFile(int file, Lockstep& ranks) {
  return Stream(file, 0, map_.DataBytes(file), [&](std::span<const char>) { return ranks.Tick(); });
}

absl::Status CheckpointReader::Verify(int part, int parts, Lockstep& ranks) {
  if (is_verified_) return absl::OkStatus();
  // The files' blocks are numbered through. Each file has one more, which stands for its header.
  const auto blocks_of = [&](int file) {
    return CeilDiv(map_.DataBytes(file), kChecksumBlockBytes) + 1;
  };
  int64_t blocks = 0;
  for (int file = 0; file < manifest_.files_size(); ++file) blocks += blocks_of(file);
  int64_t begin = part * (blocks / parts) + std::min<int64_t>(part, blocks % parts);
  int64_t end = begin + blocks / parts + (part < blocks % parts ? 1 : 0);
  for (int file = 0; file < manifest_.files_size(); ++file) {
    const int64_t first = std::max<int64_t>(begin, 0);
    if (first < std::min(end, blocks_of(file))) {
      SHARDLINE_RETURN_IF_ERROR(Stream(file, first * kChecksumBlockBytes,
                                       std::min(end * kChecksumBlockBytes, map_.DataBytes(file)),
                                       [&](std::span<const char>) { return ranks.Tick(); }));
      SHARDLINE_RETURN_IF_ERROR(ranks.Tick());
    }
    begin -= blocks_of(file);
    end -= blocks_of(file);
  }
  return absl::OkStatus();
}

absl::Status CheckpointReader::ForEachExtent(const Manifest::Array& array,
                                             const ArrayRegion& region, int64_t first,
                                             int64_t count,
                                             absl::FunctionRef<absl::Status(const Extent&)> visit) {
  SHARDLINE_ASSIGN_OR_RETURN(const ArrayRegion wanted, CheckedRegion(array, region, first, count));
  const int64_t item = ItemBytes(array);
  const int place = places_.at(array.key());
  for (const StoredRegion& stored : map_.RegionsOf(array)) {
    const auto split = [&](const CommonRun& run) -> absl::Status {
      for (int64_t done = 0; done < run.count;) {
        const int file = stored.files[(run.stored + done) / stored.piece_elements];
        const int64_t within = (run.stored + done) % stored.piece_elements;
        const int64_t length = std::min(run.count - done, stored.piece_elements - within);
        SHARDLINE_ASSIGN_OR_RETURN(const Index* index, IndexOf(file));
        const int64_t begin = index->starts[place] + within * item;
        SHARDLINE_RETURN_IF_ERROR(
            visit({file, begin, begin + length * item, (run.wanted + done - first) * item}));
        done += length;
      }
      return absl::OkStatus();
    };
    SHARDLINE_RETURN_IF_ERROR(
        ForEachCommonRun(wanted, first, first + count, stored.indices, split));
  }
  return absl::OkStatus();
}

absl::Status CheckpointReader::Scatter(std::vector<Extent>& extents, char* to) {
  std::ranges::sort(extents, {}, [](const Extent& e) { return std::pair(e.file, e.begin); });
  for (auto next = extents.begin(); next != extents.end();) {
    // One request reads on over gaps that are no longer than a block.
    auto after = next + 1;
    int64_t stop = next->end;
    for (; after != extents.end() && after->file == next->file &&
           after->begin - stop <= kChecksumBlockBytes;
         ++after) {
      stop = std::max(stop, after->end);
    }
    int64_t at = next->begin;
    SHARDLINE_RETURN_IF_ERROR(Stream(next->file, at, stop, [&](std::span<const char> bytes) {
      const int64_t end = at + std::ssize(bytes);
      for (auto extent = next; extent != after && extent->begin < end; ++extent) {
        const int64_t from = std::max(at, extent->begin);
        if (from >= extent->end) continue;
        std::memcpy(to + extent->place + (from - extent->begin), bytes.data() + (from - at),
                    std::min(end, extent->end) - from);
      }
      while (next != after && next->end <= end) ++next;
      at = end;
      return absl::OkStatus();
    }));
  }
  extents.clear();
  return absl::OkStatus();
}

absl::StatusOr<const Manifest::Array*> CheckpointReader::ScalesOf(
    const Manifest::Array& array) const {
  if (!CodedTypeOf(array).has_value()) {
    return absl::UnimplementedError(
        absl::StrCat("'", array.key(), "' in '", path_, "' has the encoding '",
                     absl::CHexEscape(array.encoding().name()),
                     "', which this release cannot read. Upgrade Shardline"));
  }
  const Manifest::Array expected = MakeScales(array, map_.RegionsOf(array)).array;
  const Manifest::Array* scales = this->array(expected.key());
  if (scales == nullptr || scales->has_encoding() || scales->dtype() != expected.dtype() ||
      !std::ranges::equal(scales->shape(), expected.shape())) {
    return absl::DataLossError(absl::StrCat("'", path_, "' is damaged: '", array.key(),
                                            "' does not have a scale for each block"));
  }
  return scales;
}

// Each run of elements gets whole blocks of a batch, of which only its own codes are read.
absl::Status CheckpointReader::Decode(const Manifest::Array& array, const ArrayRegion& region,
                                      int64_t first, std::span<char> to) {
  const auto count = static_cast<int64_t>(to.size() / sizeof(float));
  SHARDLINE_ASSIGN_OR_RETURN(const Manifest::Array* scales, ScalesOf(array));
  SHARDLINE_ASSIGN_OR_RETURN(const ArrayRegion wanted, CheckedRegion(array, region, first, count));
  const DType dtype = CodedTypeOf(array).value_or(DType::kLog8);
  const int64_t room = std::min(kMostCodedBlocks, count);
  std::string batch(room * (kBlockElements + kScaleBytes), '\0');
  const int64_t scales_start = room * kBlockElements;
  std::vector<Extent> extents;
  std::vector<CommonRun> runs;  // From places in the batch to places in `to`.
  int64_t used = 0;
  const auto flush = [&]() -> absl::Status {
    SHARDLINE_RETURN_IF_ERROR(Scatter(extents, batch.data()));
    for (const CommonRun& run : std::exchange(runs, {})) {
      DecodeRun(dtype, batch.data(), batch.data() + scales_start, run, to.data());
    }
    used = 0;
    return absl::OkStatus();
  };
  const auto fetch = [&](const Manifest::Array& from, const ArrayRegion& part, int64_t begin,
                         int64_t length, int64_t place) {
    return ForEachExtent(from, part, begin, length, [&](const Extent& extent) {
      extents.push_back({extent.file, extent.begin, extent.end, place + extent.place});
      return absl::OkStatus();
    });
  };
  int64_t earlier_blocks = 0;
  for (const StoredRegion& stored : map_.RegionsOf(array)) {
    const auto add = [&](const CommonRun& run) -> absl::Status {
      for (int64_t done = 0; done < run.count;) {
        if (used == room) SHARDLINE_RETURN_IF_ERROR(flush());
        const int64_t begin = run.stored + done;
        const int64_t place = used * kBlockElements + begin % kBlockElements;
        const int64_t length = std::min(run.count - done, scales_start - place);
        const int64_t blocks = CeilDiv(place + length, kBlockElements) - used;
        SHARDLINE_RETURN_IF_ERROR(fetch(array, stored.indices, begin, length, place));
        SHARDLINE_RETURN_IF_ERROR(fetch(*scales, {}, earlier_blocks + begin / kBlockElements,
                                        blocks, scales_start + used * kScaleBytes));
        runs.push_back({run.wanted + done - first, place, length});
        used += blocks;
        done += length;
      }
      return absl::OkStatus();
    };
    SHARDLINE_RETURN_IF_ERROR(ForEachCommonRun(wanted, first, first + count, stored.indices, add));
    earlier_blocks += CeilDiv(ElementsOf(stored.indices), kBlockElements);
  }
  return flush();
}

// A save puts each scale in the file of its block.
absl::Status CheckpointReader::OpenFilesOf(const Manifest::Array& array, const ArrayRegion& region,
                                           int64_t first, int64_t count) {
  if (array.has_encoding()) SHARDLINE_RETURN_IF_ERROR(ScalesOf(array).status());
  return ForEachExtent(array, region, first, count, [](const Extent&) { return absl::OkStatus(); });
}

absl::Status CheckpointReader::Read(const Manifest::Array& array, const ArrayRegion& region,
                                    int64_t first, std::span<char> to) {
  const int64_t item = CodedTypeOf(array).has_value() ? SizeOf(DType::kFloat32) : ItemBytes(array);
  if (std::ssize(to) % item != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(to.size(), " bytes are no whole elements of '", array.key(), "'"));
  }
  if (array.has_encoding()) return Decode(array, region, first, to);
  std::vector<Extent> extents;
  const auto add = [&](const Extent& extent) {
    extents.push_back(extent);
    return extents.size() < kMostExtents ? absl::OkStatus() : Scatter(extents, to.data());
  };
  SHARDLINE_RETURN_IF_ERROR(ForEachExtent(array, region, first, std::ssize(to) / item, add));
  return Scatter(extents, to.data());
}

}  // namespace shardline
