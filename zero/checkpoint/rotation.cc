#include "zero/checkpoint/rotation.h"

#include <algorithm>
#include <filesystem>
#include <system_error>
#include <tuple>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "aio/directories.h"
#include "zero/checkpoint/checkpoint_format.h"

namespace shardline {
namespace {

namespace fs = std::filesystem;

// With a '/', which no tag has, in place of each number.
std::string KindOf(const std::string& name) {
  std::string kind;
  for (const char c : name) {
    if (!absl::ascii_isdigit(c)) {
      kind += c;
    } else if (!kind.ends_with('/')) {
      kind += '/';
    }
  }
  return kind;
}

// The directories of that kind, without links to any.
std::vector<std::string> OfKind(const fs::path& directory, const std::string& name) {
  std::vector<std::string> names = ListDirectory(directory).value_or(std::vector<std::string>());
  std::erase_if(names, [&, kind = KindOf(name)](const std::string& other) {
    std::error_code error;
    return KindOf(other) != kind || !fs::is_directory(fs::symlink_status(directory / other, error));
  });
  return names;
}

void RemoveTree(const fs::path& path, Lockstep& ranks) {
  std::error_code error;
  for (const std::string& name : ListDirectory(path).value_or(std::vector<std::string>())) {
    fs::remove_all(path / name, error);
    ranks.Tick().IgnoreError();  // Agree will return it.
  }
  fs::remove(path, error);
}

}  // namespace

std::string PartialName(const std::string& tag) { return absl::StrCat(".", tag, ".partial"); }

void RotateTags(SystemCalls& calls, const std::string& directory, const std::string& tag,
                const std::string& spared, int keep, Lockstep& ranks) {
  const fs::path root = directory;
  const auto remove_partial = [&] {
    for (const std::string& name : OfKind(root, PartialName(tag))) RemoveTree(root / name, ranks);
  };
  remove_partial();

  // The numbers decide between saves within one tick of the file system's clock.
  std::vector<std::tuple<fs::file_time_type, size_t, std::string>> others;
  for (const std::string& name : OfKind(root, tag)) {
    std::error_code error;
    const fs::file_time_type saved = fs::last_write_time(root / name / kManifestName, error);
    if (!error && name != tag) others.emplace_back(saved, name.size(), name);
  }
  std::ranges::sort(others);
  for (int64_t i = 0; i < std::ssize(others) - (keep - 1); ++i) {
    const std::string& name = std::get<std::string>(others[i]);
    if (name != spared) Rename(calls, root / name, root / PartialName(name)).IgnoreError();
  }
  if (SyncDirectory(calls, directory).ok()) remove_partial();
}

}  // namespace shardline
