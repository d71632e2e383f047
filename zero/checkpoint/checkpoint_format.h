#ifndef SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_FORMAT_H_
#define SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_FORMAT_H_

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/kernels/dtype.h"
#include "zero/checkpoint/checkpoint.pb.h"
#include "zero/checkpoint/piece_map.h"

// The bytes of a checkpoint, as docs/checkpoint-format.md specifies them. No I/O.

namespace shardline {

constexpr int kCheckpointVersion = 2;
constexpr int64_t kMostArrayBytes = int64_t{1} << 56;  // Of all arrays together.
constexpr int64_t kChecksumBlockBytes = int64_t{1} << 16;
constexpr std::string_view kManifestName = "manifest.txtpb";
constexpr std::string_view kLatestName = "latest";

// What the keys of a parameter's arrays start with. The rest is its name.
constexpr std::string_view kWeightPrefix = "weight/";
// In the order of OptimizerState::Array.
constexpr std::array<std::string_view, 3> kStatePrefixes = {"master/", "first_moment/",
                                                            "second_moment/"};

// The 64-bit XXH3 hash of `bytes`.
uint64_t ChecksumOf(std::span<const char> bytes);

// A tag must be the name of a directory, and no path.
absl::Status CheckTag(std::string_view tag);

// Convert to and from safetensors' names. FindDType knows only fp32, bf16 and fp16.
std::string_view StoredName(DType dtype);
std::optional<DType> FindDType(std::string_view stored_name);

// Returns InvalidArgument unless the key, dtype, shape and step count are valid.
absl::Status CheckArray(const Manifest::Array& array);
// These two need an array that CheckArray accepts. They give the size of an element, and the number
// of elements.
int64_t ItemBytes(const Manifest::Array& array);
int64_t ElementsOf(const Manifest::Array& array);

// Puts the widest elements first, which keeps every piece aligned.
void SortArrays(Manifest& manifest);

// The size of the table of checksums for so much data.
int64_t TableBytes(int64_t data_bytes);

// The size of the file with that number, of which `facts` need have only the header's.
int64_t FileBytes(const Manifest::File& facts, const PieceMap& map, int file);

// The file's safetensors header, in whole pages.
std::string MakeHeader(const Manifest& manifest, const PieceMap& map, int file,
                       std::string_view name);

// The text of the manifest's file, whose first line has the version and a checksum of the rest.
std::string EncodeManifest(const Manifest& manifest);
// The version in that first line, or 0 if `text` is no manifest.
int VersionOf(std::string_view text);
// Parses and checks what this or an earlier release has written, and gives it the present version's
// form. Errors call it `path`.
absl::StatusOr<Manifest> DecodeManifest(std::string_view text, const std::string& path);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_FORMAT_H_
