#include "tools/cli/profile.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <utility>

#include "absl/strings/str_cat.h"

namespace shardline::cli {

absl::StatusOr<Profile> Profile::Open(const std::string& path, bool on_gpu) {
  const auto refuse = [&](const char* why) {
    return absl::InvalidArgumentError(absl::StrCat("cannot use the profile '", path, "': ", why));
  };
  if (access(std::filesystem::absolute(path).parent_path().c_str(), W_OK) != 0) {
    return refuse("its directory is missing or cannot be written");
  }
  if (!std::filesystem::exists(path)) return Profile(path, {{"base", on_gpu ? "h100" : "cpu"}});
  if (!std::filesystem::is_regular_file(path)) return refuse("it is no file");
  Profile profile(path, Json::parse(std::ifstream(path), nullptr, /*allow_exceptions=*/false));
  const Json& fields = profile.fields_;
  if (!fields.is_object() || !(fields.contains("base") || fields.contains("on_host"))) {
    return refuse("it is no JSON object with 'base' or 'on_host'");
  }
  if (on_gpu && profile.on_host()) return refuse("it is the CPU's. Name another with --profile");
  return profile;
}

bool Profile::on_host() const {
  return fields_.contains("on_host") ? fields_["on_host"] == true : fields_["base"] == "cpu";
}

absl::Status Profile::Update(const Json& fields, Report& report) {
  fields_.update(fields);
  const std::string partial = absl::StrCat(path_, ".", getpid(), ".partial");
  std::ofstream file(partial);
  file << fields_.dump(1) << "\n";
  file.close();
  std::error_code error;
  if (file) std::filesystem::rename(partial, path_, error);
  if (!file || error) {
    std::filesystem::remove(partial, error);
    return absl::InternalError(absl::StrCat("cannot write the profile '", path_, "'"));
  }
  report.facts["profile"] = path_;
  report.facts["written"] = fields;
  absl::StrAppend(&report.text, "\n", path_, " now has ", fields.dump(), "\n");
  return absl::OkStatus();
}

}  // namespace shardline::cli
