// A key is a file, which is written under another name and then renamed.

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "core/base/file_descriptor.h"
#include "core/base/status_macros.h"
#include "sdk/border.h"
#include "shardline/comm.h"

namespace shardline::sdk {
namespace {

absl::Status StoreError(const char* verb, const std::string& path) {
  const std::string cause = std::generic_category().message(errno);
  return absl::InternalError(absl::StrCat("the store cannot ", verb, " '", path, "': ", cause));
}

absl::Status WriteAll(const std::string& path, std::string_view rest) {
  const FileDescriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (!file) return StoreError("create", path);
  while (!rest.empty()) {
    const ssize_t count = write(file.get(), rest.data(), rest.size());
    if (count < 0 && errno != EINTR) return StoreError("write", path);
    if (count > 0) rest.remove_prefix(count);
  }
  // NFS reports a failed write when any descriptor of the file is closed.
  return close(dup(file.get())) == 0 ? absl::OkStatus() : StoreError("write", path);
}

class FileStore final : public Store {
 public:
  explicit FileStore(std::string directory) : directory_(std::move(directory)) {}

  Status Set(const std::string& key, const std::string& value) override {
    return Guarded([&] {
      const absl::StatusOr<std::string> path = PathOf(key);
      if (!path.ok()) return path.status();
      const std::string partial = *path + "_partial";
      absl::Status status = WriteAll(partial, value);
      if (status.ok() && rename(partial.c_str(), path->c_str()) != 0) {
        status = StoreError("rename", partial);
      }
      if (!status.ok()) unlink(partial.c_str());
      return status;
    });
  }

  Result<std::optional<std::string>> Take(const std::string& key) override {
    return Guarded([&]() -> absl::StatusOr<std::optional<std::string>> {
      SHARDLINE_ASSIGN_OR_RETURN(const std::string path, PathOf(key));
      // Opening the directory makes NFS forget that a name was missing.
      if (!FileDescriptor(open(directory_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC))) {
        return StoreError("open", directory_);
      }
      const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
      if (!file && errno == ENOENT) return std::nullopt;
      if (!file) return StoreError("open", path);
      std::string value;
      std::array<char, 1 << 16> block;
      while (const ssize_t count = read(file.get(), block.data(), block.size())) {
        if (count < 0 && errno != EINTR) return StoreError("read", path);
        if (count > 0) value.append(block.data(), count);
      }
      if (unlink(path.c_str()) != 0) return StoreError("remove", path);
      return value;
    });
  }

 private:
  absl::StatusOr<std::string> PathOf(const std::string& key) const {
    const auto plain = [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '.'; };
    if (key.empty() || key[0] == '.' || !std::ranges::all_of(key, plain)) {
      return absl::InvalidArgumentError(absl::StrCat("'", key, "' is no key of a store"));
    }
    return absl::StrCat(directory_, "/", key);
  }

  const std::string directory_;
};

}  // namespace

Result<std::shared_ptr<Store>> OpenFileStore(const std::string& directory) {
  return Guarded([&]() -> absl::StatusOr<std::shared_ptr<Store>> {
    std::error_code error;
    std::filesystem::create_directories(directory, error);
    if (error) {
      return absl::InvalidArgumentError(
          absl::StrCat("cannot use '", directory, "' for a store: ", error.message()));
    }
    return std::make_shared<FileStore>(std::filesystem::absolute(directory));
  });
}

}  // namespace shardline::sdk
