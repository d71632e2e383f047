#include <map>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"
#include "tools/cli/commands.h"
#include "zero/checkpoint/checkpoint_format.h"
#include "zero/checkpoint/checkpoint_search.h"
#include "zero/checkpoint/checkpoint_summary.h"
#include "zero/layout/format_bytes.h"

namespace shardline::cli {
namespace {

constexpr int64_t kVerifiedAtOnce = int64_t{1} << 30;

std::string TorchName(const std::string& stored) {
  const std::map<std::string, const char*> names = {
      {"BOOL", "bool"},          {"U8", "uint8"},      {"I8", "int8"},
      {"U16", "uint16"},         {"I16", "int16"},     {"U32", "uint32"},
      {"I32", "int32"},          {"U64", "uint64"},    {"I64", "int64"},
      {"F16", "float16"},        {"BF16", "bfloat16"}, {"F32", "float32"},
      {"F64", "float64"},        {"C64", "complex64"}, {"F8_E4M3", "float8_e4m3fn"},
      {"F8_E5M2", "float8_e5m2"}};
  const auto found = names.find(stored);
  return found == names.end() ? stored : found->second;
}

Json FilesOf(const Manifest& manifest) {
  Json names = Json::array();
  for (const Manifest::File& file : manifest.files()) names.push_back(file.name());
  return names;
}

int64_t BytesOf(const Manifest::Array& array) { return ElementsOf(array) * ItemBytes(array); }

}  // namespace

absl::StatusOr<Report> InspectCheckpoint(const std::string& path) {
  SHARDLINE_ASSIGN_OR_RETURN(const auto reader, OpenCheckpoint(path, {}));
  SHARDLINE_ASSIGN_OR_RETURN(const CheckpointSummary summary, Summarize(*reader));
  const Manifest& manifest = reader->manifest();
  std::map<std::string, int64_t> sizes;
  nlohmann::json tensors = nlohmann::json::object();  // Sorted, since Json looks keys up in turn.
  int64_t elements = 0;
  for (const Manifest::Array& array : manifest.arrays()) {
    sizes[array.key().substr(0, array.key().find('/'))] += BytesOf(array);
    if (array.key().starts_with(kWeightPrefix)) elements += ElementsOf(array);
    tensors[array.key()] = {{"dtype", TorchName(array.dtype())},
                            {"shape", std::vector(array.shape().begin(), array.shape().end())}};
    if (array.has_encoding()) tensors[array.key()]["encoding"] = array.encoding().name();
  }

  Report report = {{{"path", reader->path()}, {"version", reader->version()}}};
  for (const char* name :
       {"world_size", "stage", "global_steps", "global_samples", "skipped_steps"}) {
    const auto found = summary.counts.find(name);
    report.facts[name] = found == summary.counts.end() ? Json() : Json(found->second);
  }
  report.facts["loss_scale"] =
      manifest.has_loss_scale() ? Json(manifest.loss_scale().scale()) : Json();
  report.facts["elements"] = elements;
  for (const auto& [name, value] : report.facts.items()) {
    if (value.is_null()) continue;
    absl::StrAppend(&report.text, name, ": ",
                    value.is_string() ? value.get<std::string>() : value.dump(), "\n");
  }
  for (const auto& [kind, bytes] : sizes) {
    absl::StrAppend(&report.text, kind, ": ", FormatBytes(bytes), "\n");
  }
  report.facts["bytes"] = sizes;
  report.facts["files"] = FilesOf(manifest);
  report.facts["ties"] = summary.ties;
  report.facts["tensors"] = tensors;
  return report;
}

absl::StatusOr<Report> VerifyCheckpoint(const std::string& path) {
  SHARDLINE_ASSIGN_OR_RETURN(const auto reader, OpenCheckpoint(path, {}));
  const Manifest& manifest = reader->manifest();
  int64_t bytes = 0;
  for (const Manifest::Array& array : manifest.arrays()) bytes += BytesOf(array);
  const int parts = static_cast<int>(bytes / kVerifiedAtOnce) + 1;
  Progress progress("verifying");
  Lockstep alone;
  for (int part = 0; part < parts; ++part) {
    SHARDLINE_RETURN_IF_ERROR(reader->Verify(part, parts, alone));
    progress.Show(part + 1, parts);
  }
  return Report{{{"path", reader->path()}, {"files", FilesOf(manifest)}, {"bytes", bytes}},
                absl::StrCat(reader->path(), " is whole: ", FormatBytes(bytes), " in ",
                             manifest.files_size(), " file(s)\n")};
}

}  // namespace shardline::cli
