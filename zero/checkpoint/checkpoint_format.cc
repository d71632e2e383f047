#include "zero/checkpoint/checkpoint_format.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "aio/operation.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/text_format.h"
#include "xxhash.h"

namespace shardline {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kMagic = "# Shardline checkpoint, version ";
constexpr std::string_view kTableKey = "checksums";
constexpr int64_t kMostHeaderBytes = 100'000'000;  // The limit of safetensors.

constexpr auto kItemBytes = std::to_array<std::pair<std::string_view, int64_t>>({{"F32", 4},
                                                                                 {"BF16", 2},
                                                                                 {"F16", 2},
                                                                                 {"F64", 8},
                                                                                 {"C64", 8},
                                                                                 {"F8_E4M3", 1},
                                                                                 {"F8_E5M2", 1},
                                                                                 {"BOOL", 1},
                                                                                 {"U8", 1},
                                                                                 {"U16", 2},
                                                                                 {"U32", 4},
                                                                                 {"U64", 8},
                                                                                 {"I8", 1},
                                                                                 {"I16", 2},
                                                                                 {"I32", 4},
                                                                                 {"I64", 8}});

bool IsPlainName(std::string_view name) {
  const auto odd = [](char c) { return c == '/' || absl::ascii_iscntrl(c); };
  return !name.empty() && name.size() <= 200 && name.front() != '.' &&
         absl::StripAsciiWhitespace(name) == name && std::ranges::none_of(name, odd);
}

std::string Quoted(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\' || absl::ascii_iscntrl(c)) {
      absl::StrAppendFormat(&quoted, "\\u%04x", c);
    } else {
      quoted += c;
    }
  }
  return quoted + '"';
}

std::string FirstLine(int version, std::string_view body) {
  return absl::StrFormat("%s%d, checksum %016x\n", kMagic, version, ChecksumOf(body));
}

absl::Status CheckManifest(const Manifest& manifest) {
  std::set<std::string_view> names;
  for (const Manifest::File& file : manifest.files()) {
    if (!IsPlainName(file.name()) || !names.insert(file.name()).second || file.header_bytes() < 8 ||
        file.header_bytes() > kMostHeaderBytes) {
      return absl::InvalidArgumentError(
          absl::StrCat("the file '", absl::CHexEscape(file.name()), "' cannot be part of one"));
    }
  }
  SHARDLINE_RETURN_IF_ERROR(PieceMap::Create(manifest, manifest.files_size()).status());
  const Manifest::LossScale& scale = manifest.loss_scale();
  if (manifest.has_loss_scale() && !(scale.scale() > 0 && scale.good_steps() >= 0)) {
    return absl::InvalidArgumentError("its loss scale is not positive");
  }
  return absl::OkStatus();
}

// In version 1 an array is one region, whose pieces lie in consecutive files.
absl::Status MigrateVersion1(Manifest& manifest) {
  CutTable cuts(manifest);
  for (Manifest::Array& array : *manifest.mutable_arrays()) {
    SHARDLINE_RETURN_IF_ERROR(CheckArray(array));
    StoredRegion region = {WholeRegion(array.shape()), array.piece_elements(), {}};
    // PieceMap refuses a region with too few files.
    for (int64_t left = ElementsOf(array), file = array.first_file();
         left > 0 && region.piece_elements > 0 && file >= 0 && file < manifest.files_size();
         left -= region.piece_elements) {
      region.files.push_back(static_cast<int>(file++));
    }
    cuts.Assign(array, {&region, 1});
    array.clear_first_file();
    array.clear_piece_elements();
  }
  return absl::OkStatus();
}

// Or Protobuf would log them.
class FirstError final : public google::protobuf::io::ErrorCollector {
 public:
  void RecordError(int /*line*/, int /*column*/, absl::string_view message) override {
    if (text.empty()) text = message;
  }

  std::string text;
};

}  // namespace

uint64_t ChecksumOf(std::span<const char> bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

absl::Status CheckTag(std::string_view tag) {
  if (IsPlainName(tag) && tag != kLatestName) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "'", absl::Utf8SafeCHexEscape(tag.substr(0, 256)),
      "' cannot be a tag. A tag names a directory within the checkpoints' own: it has 1 to 200 "
      "bytes, no '/', no '.' or space in front and no space at the end, and is not 'latest'"));
}

std::string_view StoredName(DType dtype) { return kItemBytes[static_cast<int>(dtype)].first; }

std::optional<DType> FindDType(std::string_view stored_name) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    if (StoredName(dtype) == stored_name) return dtype;
  }
  return std::nullopt;
}

absl::Status CheckArray(const Manifest::Array& array) {
  const auto invalid = [&](std::string_view what) {
    return absl::InvalidArgumentError(absl::StrCat("'", array.key(), "' has ", what));
  };
  if (array.key().find('/') == std::string::npos) return invalid("no kind before its name");
  if (ItemBytes(array) == 0) return invalid(absl::StrCat("the unknown dtype ", array.dtype()));
  int64_t bound = ItemBytes(array);
  for (const int64_t extent : array.shape()) {
    if (extent < 0 || extent > kMostArrayBytes / bound) return invalid("an impossible shape");
    bound *= std::max<int64_t>(extent, 1);
  }
  if (array.steps() < 0) return invalid("a negative step count");
  return absl::OkStatus();
}

int64_t ItemBytes(const Manifest::Array& array) {
  for (const auto& [name, bytes] : kItemBytes) {
    if (name == array.dtype()) return bytes;
  }
  return 0;
}

int64_t ElementsOf(const Manifest::Array& array) {
  return std::accumulate(array.shape().begin(), array.shape().end(), int64_t{1},
                         std::multiplies<>());
}

void SortArrays(Manifest& manifest) {
  auto& arrays = *manifest.mutable_arrays();
  std::stable_sort(arrays.pointer_begin(), arrays.pointer_end(),
                   [](const auto* a, const auto* b) { return ItemBytes(*a) > ItemBytes(*b); });
}

int64_t TableBytes(int64_t data_bytes) {
  return CeilDiv(data_bytes, kChecksumBlockBytes) * int64_t{sizeof(uint64_t)};
}

int64_t FileBytes(const Manifest::File& facts, const PieceMap& map, int file) {
  return facts.header_bytes() + map.DataBytes(file) + TableBytes(map.DataBytes(file));
}

std::string MakeHeader(const Manifest& manifest, const PieceMap& map, int file,
                       std::string_view name) {
  std::string json = absl::StrCat(R"({"__metadata__":{"shardline":)", Quoted(name), "}");
  int64_t end = 0;
  const auto add = [&](std::string_view key, std::string_view dtype, std::string_view shape,
                       int64_t bytes) {
    absl::StrAppend(&json, ",", Quoted(key), R"(:{"dtype":")", dtype, R"(","shape":[)", shape,
                    R"(],"data_offsets":[)", end, ",", end + bytes, "]}");
    end += bytes;
  };
  for (const Manifest::Array& array : manifest.arrays()) {
    if (const int64_t bytes = map.PieceBytes(array, file); bytes > 0) {
      add(array.key(), array.dtype(), absl::StrJoin(map.PieceShape(array, file), ","), bytes);
    }
  }
  add(kTableKey, "U8", absl::StrCat(TableBytes(end)), TableBytes(end));
  json += '}';
  json.resize(RoundUp(8 + std::ssize(json), kPageBytes) - 8, ' ');
  const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{json.size()});
  return std::string(length.begin(), length.end()) + json;
}

std::string EncodeManifest(const Manifest& manifest) {
  google::protobuf::TextFormat::Printer printer;
  printer.SetUseShortRepeatedPrimitives(true);
  std::string body;
  printer.PrintToString(manifest, &body);
  return FirstLine(kCheckpointVersion, body) + body;
}

int VersionOf(std::string_view text) {
  int version = 0;
  const bool found = absl::ConsumePrefix(&text, kMagic) &&
                     absl::SimpleAtoi(text.substr(0, text.find(',')), &version);
  return found ? std::max(version, 0) : 0;
}

absl::StatusOr<Manifest> DecodeManifest(std::string_view text, const std::string& path) {
  const auto refuse = [&](const auto&... why) {
    return absl::DataLossError(absl::StrCat("'", path, "' ", why...));
  };
  const int version = VersionOf(text);
  if (version == 0) {
    return refuse("is damaged, or is not the manifest of a Shardline checkpoint");
  }
  if (version > kCheckpointVersion) {
    return refuse("has version ", version, ", and this release reads up to version ",
                  kCheckpointVersion, ". Upgrade Shardline");
  }
  const std::string_view body = text.substr(text.find('\n') + 1);
  if (text.substr(0, text.size() - body.size()) != FirstLine(version, body)) {
    return refuse("is damaged: its checksum is wrong");
  }
  Manifest manifest;
  FirstError error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  if (!parser.ParseFromString(body, &manifest)) return refuse("is no manifest: ", error.text);
  absl::Status status = version == 1 ? MigrateVersion1(manifest) : absl::OkStatus();
  if (status.ok()) status = CheckManifest(manifest);
  if (!status.ok()) return refuse("is no manifest: ", status.message());
  return manifest;
}

}  // namespace shardline
