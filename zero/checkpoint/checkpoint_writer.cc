#include "zero/checkpoint/checkpoint_writer.h"

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <random>
#include <system_error>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "aio/directories.h"
#include "aio/disk_error.h"
#include "core/base/status_macros.h"
#include "zero/checkpoint/checkpoint_format.h"

namespace shardline {
namespace {

namespace fs = std::filesystem;

constexpr size_t kIdLength = 16;
constexpr std::string_view kIdPrefix = "shard-";
constexpr std::string_view kDraftSuffix = "-manifest.tmp";

// The id in the name of a file that a save has made, or nothing.
std::string_view IdOf(std::string_view name) {
  if (!name.starts_with(kIdPrefix) ||
      !(name.ends_with(".safetensors") || name.ends_with(kDraftSuffix))) {
    return "";
  }
  const std::string_view id = name.substr(kIdPrefix.size(), kIdLength);
  return id.size() == kIdLength && std::ranges::all_of(id, absl::ascii_isxdigit) ? id : "";
}

absl::Status CheckTarget(const CheckpointTarget& target) {
  if (target.directory.empty() || target.directory.find('\0') != std::string::npos) {
    return absl::InvalidArgumentError("a checkpoint needs the path of a directory");
  }
  return CheckTag(target.tag);
}

// Collective. Returns the manifest without its files.
absl::StatusOr<Manifest> AgreeOnContents(const CheckpointTarget& target,
                                         std::span<const OwnPiece> pieces, Lockstep& ranks) {
  SHARDLINE_ASSIGN_OR_RETURN(const std::string tag, ranks.Broadcast(target.tag));
  absl::Status status = CheckTarget(target);
  if (tag != target.tag) {
    status.Update(absl::InvalidArgumentError(absl::StrCat("the tag is '", target.tag, "', but '",
                                                          tag, "' on rank ", ranks.job_rank(0))));
  }
  const absl::StatusOr<std::string> report = ReportPieces(pieces);
  status.Update(report.status());
  SHARDLINE_RETURN_IF_ERROR(ranks.Agree(status));
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<std::string> reports, ranks.Gather(*report));
  absl::StatusOr<Manifest> manifest = Manifest();
  if (ranks.rank() == 0) {
    manifest = MergeReports(reports, [&](int rank) { return ranks.job_rank(rank); });
  }
  SHARDLINE_RETURN_IF_ERROR(ranks.Agree(manifest.status()));
  SHARDLINE_ASSIGN_OR_RETURN(const std::string bytes,
                             ranks.Broadcast(manifest->SerializeAsString()));
  if (!manifest->ParseFromString(bytes)) return absl::InternalError("the manifest is garbled");
  return manifest;
}

}  // namespace

std::string CheckpointWriter::Path(std::string_view name) const {
  return fs::path(target_.directory) / name;
}

std::string CheckpointWriter::SaveDirectory(std::string_view name) const {
  const fs::path directory =
      Path(hidden_ ? absl::StrCat(".", target_.tag, ".partial") : target_.tag);
  return name.empty() ? directory : directory / name;
}

std::string CheckpointWriter::FileOf(int rank) const {
  return SaveDirectory(absl::StrFormat("%s%s-%05d.safetensors", kIdPrefix, id_, rank));
}

absl::StatusOr<std::unique_ptr<CheckpointWriter>> CheckpointWriter::Begin(
    CheckpointTarget target, std::span<const OwnPiece> pieces,
    const std::optional<Manifest::LossScale>& loss_scale, const CheckpointStorage& storage,
    Device* device, Lockstep& ranks) {
  auto writer = absl::WrapUnique(new CheckpointWriter(std::move(target), storage.calls));
  SHARDLINE_ASSIGN_OR_RETURN(writer->manifest_, AgreeOnContents(writer->target_, pieces, ranks));
  SHARDLINE_ASSIGN_OR_RETURN(writer->map_, PieceMap::Create(writer->manifest_, ranks.size()));
  if (loss_scale.has_value()) *writer->manifest_.mutable_loss_scale() = *loss_scale;
  const auto create = [&]() -> absl::Status {
    const int64_t ring_bytes =
        std::min(storage.staging_bytes, writer->map_.DataBytes(ranks.rank()));
    SHARDLINE_ASSIGN_OR_RETURN(
        writer->pieces_,
        PieceWriter::Create(*writer->io_, writer->FileOf(ranks.rank()), ring_bytes, device));
    return absl::OkStatus();
  };
  const auto lead = [&]() -> absl::Status {
    SHARDLINE_ASSIGN_OR_RETURN(writer->io_, Io::Create(storage.io, storage.calls));
    if (ranks.rank() != 0) return absl::OkStatus();
    SHARDLINE_RETURN_IF_ERROR(writer->MakeSaveDirectory());
    if (writer->hidden_) writer->RemoveFiles(/*this_save=*/false, ranks);
    return create();
  };
  const auto begin = [&]() -> absl::Status {
    SHARDLINE_RETURN_IF_ERROR(ranks.Agree(lead()));
    SHARDLINE_ASSIGN_OR_RETURN(const std::string place,
                               ranks.Broadcast(writer->id_ + (writer->hidden_ ? "." : "")));
    writer->id_ = place.substr(0, kIdLength);
    writer->hidden_ = place.size() > kIdLength;
    SHARDLINE_RETURN_IF_ERROR(ranks.Agree(writer->FindSaveDirectory(ranks)));
    return ranks.Agree(ranks.rank() == 0 ? absl::OkStatus() : create());
  };
  if (absl::Status status = begin(); !status.ok()) {
    return writer->RollBack(std::move(status), ranks.rank());
  }
  return writer;
}

absl::Status CheckpointWriter::MakeSaveDirectory() {
  std::random_device random;
  id_ = absl::StrFormat("%08x%08x", random(), random());
  std::error_code error;
  const fs::file_status found = fs::status(Path(target_.tag), error);
  if (fs::exists(found) && !fs::is_directory(found)) {
    return DiskError(absl::StrCat("save a checkpoint in '", Path(target_.tag), "'"), ENOTDIR);
  }
  hidden_ = !fs::exists(found);
  SHARDLINE_ASSIGN_OR_RETURN(new_directories_, MakeDirectories(*calls_, SaveDirectory()));
  return absl::OkStatus();
}

absl::Status CheckpointWriter::FindSaveDirectory(const Lockstep& ranks) {
  const absl::Time deadline = absl::Now() + absl::Seconds(2);
  for (std::error_code error; !fs::exists(FileOf(0), error);) {
    if (absl::Now() > deadline) {
      return absl::FailedPreconditionError(absl::StrCat(
          "'", target_.directory, "' is not the directory that rank ", ranks.job_rank(0),
          " has. Save checkpoints on a file system that all ranks share"));
    }
    // Listing a directory makes an NFS client forget the names that it has found missing there.
    for (fs::path path = SaveDirectory(); path.has_relative_path(); path = path.parent_path()) {
      const fs::directory_iterator listing(path, error);
    }
    absl::SleepFor(absl::Milliseconds(100));
  }
  return absl::OkStatus();
}

absl::Status CheckpointWriter::Finish(FillPiece fill, Lockstep& ranks) {
  const auto prepare = [&]() -> absl::Status {
    const absl::StatusOr<Manifest::File> file = pieces_->Write(manifest_, map_, fill, ranks);
    SHARDLINE_RETURN_IF_ERROR(ranks.Agree(file.status()));
    SHARDLINE_ASSIGN_OR_RETURN(const auto files, ranks.Gather(file->SerializeAsString()));
    return ranks.Agree(ranks.rank() == 0 ? WriteManifest(files) : absl::OkStatus());
  };
  if (absl::Status status = prepare(); !status.ok())
    return RollBack(std::move(status), ranks.rank());
  return ranks.Agree(ranks.rank() == 0 ? Commit(ranks) : absl::OkStatus());
}

absl::Status CheckpointWriter::WriteFile(const std::string& path, std::string_view text) {
  SHARDLINE_RETURN_IF_ERROR(RemoveFile(*calls_, path));
  SHARDLINE_ASSIGN_OR_RETURN(auto file, io_->Open(path, File::Mode::kWrite, 0666));
  SHARDLINE_RETURN_IF_ERROR(WriteBytes(*io_, file, 0, text));
  return io_->Sync(std::move(file))->Synchronize();
}

absl::Status CheckpointWriter::WriteManifest(const std::vector<std::string>& files) {
  for (const std::string& file : files) {
    if (!manifest_.add_files()->ParseFromString(file)) {
      return absl::InternalError("a rank's report is garbled");
    }
  }
  return WriteFile(SaveDirectory(absl::StrCat(kIdPrefix, id_, kDraftSuffix)),
                   EncodeManifest(manifest_));
}

absl::Status CheckpointWriter::Commit(Lockstep& ranks) {
  SHARDLINE_RETURN_IF_ERROR(Rename(*calls_,
                                   SaveDirectory(absl::StrCat(kIdPrefix, id_, kDraftSuffix)),
                                   SaveDirectory(kManifestName)));
  SHARDLINE_RETURN_IF_ERROR(SyncDirectory(*calls_, SaveDirectory()));
  if (hidden_) SHARDLINE_RETURN_IF_ERROR(Rename(*calls_, SaveDirectory(), Path(target_.tag)));
  hidden_ = false;
  SHARDLINE_RETURN_IF_ERROR(SyncDirectory(*calls_, target_.directory));
  if (!new_directories_.empty()) new_directories_.pop_back();  // The home.
  for (const std::string& made : new_directories_) {
    SHARDLINE_RETURN_IF_ERROR(SyncDirectory(*calls_, made + "/.."));
  }
  if (target_.latest) {
    const std::string draft = Path(absl::StrCat(".", target_.tag, ".latest"));
    SHARDLINE_RETURN_IF_ERROR(WriteFile(draft, target_.tag));
    SHARDLINE_RETURN_IF_ERROR(Rename(*calls_, draft, Path(kLatestName)));
    SHARDLINE_RETURN_IF_ERROR(SyncDirectory(*calls_, target_.directory));
  }
  RemoveFiles(/*this_save=*/false, ranks);
  return absl::OkStatus();
}

void CheckpointWriter::RemoveFiles(bool this_save, Lockstep& ranks) {
  for (const std::string& name :
       ListDirectory(SaveDirectory()).value_or(std::vector<std::string>())) {
    const std::string_view id = IdOf(name);
    if (id.empty() ? hidden_ && name == kManifestName : (id == id_) == this_save) {
      RemoveFile(*calls_, SaveDirectory(name)).IgnoreError();
      ranks.Tick().IgnoreError();  // Agree will return it.
    }
  }
}

absl::Status CheckpointWriter::RollBack(absl::Status cause, int rank) {
  if (rank != 0 || id_.empty()) return cause;
  Lockstep alone;
  RemoveFiles(/*this_save=*/true, alone);
  if (hidden_) calls_->RemoveDirectory(SaveDirectory());
  return cause;
}

}  // namespace shardline
