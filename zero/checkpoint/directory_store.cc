#include "zero/checkpoint/directory_store.h"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <map>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "aio/directories.h"
#include "aio/disk_error.h"
#include "aio/pinned_memory.h"
#include "core/base/status_macros.h"
#include "zero/checkpoint/checkpoint_format.h"
#include "zero/checkpoint/mirrors.h"
#include "zero/checkpoint/rotation.h"

namespace shardline {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDraftSuffix = "-manifest.tmp";

// The id in the name of a file that a save has made, or nothing.
std::string_view IdOf(std::string_view name) {
  if (!name.starts_with(kShardPrefix) ||
      !(name.ends_with(".safetensors") || name.ends_with(kDraftSuffix))) {
    return "";
  }
  const std::string_view id = name.substr(kShardPrefix.size(), kSaveIdLength);
  return id.size() == kSaveIdLength && std::ranges::all_of(id, absl::ascii_isxdigit) ? id : "";
}

class DiskFile final : public StoredFile {
 public:
  DiskFile(std::shared_ptr<Io> io, std::shared_ptr<File> file)
      : io_(std::move(io)), file_(std::move(file)) {}

  absl::StatusOr<int64_t> Size() const override { return file_->Size(); }
  EventPtr Read(int64_t offset, Buffer to) override {
    return io_->Read(file_, offset, std::move(to));
  }

 private:
  const std::shared_ptr<Io> io_;
  const std::shared_ptr<File> file_;
};

absl::StatusOr<std::string> ReadText(const OpenStoredFile& open, std::string_view name,
                                     int64_t most_bytes) {
  SHARDLINE_ASSIGN_OR_RETURN(const auto file, open(std::string(name)));
  return ReadStored(*file, 0, most_bytes);
}

}  // namespace

std::string DirectoryStore::PathOf(const std::string& tag) const {
  return tag.empty() ? fs::path(target_.directory) : fs::path(target_.directory) / tag;
}

std::string DirectoryStore::SaveDirectory(std::string_view name) const {
  const fs::path directory = PathOf(hidden_ ? PartialName(target_.tag) : target_.tag);
  return name.empty() ? directory : directory / name;
}

std::string DirectoryStore::Draft() const {
  return SaveDirectory(absl::StrCat(kShardPrefix, id_, kDraftSuffix));
}

absl::Status DirectoryStore::Start() {
  SHARDLINE_ASSIGN_OR_RETURN(io_, Io::Create(storage_.io, storage_.calls));
  return absl::OkStatus();
}

absl::Status DirectoryStore::Begin(const PieceMap& map, Device* device, Lockstep& ranks) {
  const bool makes_home = ranks.rank() == 0 || target_.node_local;
  const auto create = [&]() -> absl::Status {
    const int64_t ring_bytes = std::min(storage_.staging_bytes, map.DataBytes(ranks.rank()));
    SHARDLINE_ASSIGN_OR_RETURN(pieces_,
                               PieceWriter::Create(*io_, FileOf(ranks.rank()), ring_bytes, device));
    return absl::OkStatus();
  };
  const auto make_home = [&]() -> absl::Status {
    if (!makes_home) return absl::OkStatus();
    SHARDLINE_RETURN_IF_ERROR(MakeSaveDirectory());
    if (hidden_) RemoveFiles(/*this_save=*/false, ranks);
    return create();
  };
  const auto begin = [&]() -> absl::Status {
    SHARDLINE_ASSIGN_OR_RETURN(id_, ranks.Broadcast(DrawSaveId()));
    SHARDLINE_RETURN_IF_ERROR(ranks.Agree(make_home()));
    if (target_.node_local) {
      const absl::StatusOr<int> leader = FindLeader(ranks);
      leader_ = leader.value_or(0);
      return ranks.Agree(leader.status());
    }
    SHARDLINE_ASSIGN_OR_RETURN(const std::string hidden, ranks.Broadcast(hidden_ ? "." : ""));
    hidden_ = !hidden.empty();
    SHARDLINE_RETURN_IF_ERROR(ranks.Agree(AwaitFirstFile(ranks)));
    return ranks.Agree(makes_home ? absl::OkStatus() : create());
  };
  absl::Status status = begin();
  return status.ok() ? status : RollBack(std::move(status), ranks.rank());
}

absl::Status DirectoryStore::MakeSaveDirectory() {
  std::error_code error;
  const fs::file_status found = fs::status(PathOf(target_.tag), error);
  if (fs::exists(found) && !fs::is_directory(found)) {
    return DiskError(absl::StrCat("save a checkpoint in '", PathOf(target_.tag), "'"), ENOTDIR);
  }
  hidden_ = !fs::exists(found);
  SHARDLINE_ASSIGN_OR_RETURN(new_directories_, MakeDirectories(calls_, target_.directory));
  return MakeDirectories(calls_, SaveDirectory()).status();
}

absl::Status DirectoryStore::AwaitFirstFile(const Lockstep& ranks) {
  const absl::Time deadline = absl::Now() + absl::Seconds(2);
  for (std::error_code error; !fs::exists(FileOf(0), error);) {
    if (absl::Now() > deadline) {
      return absl::FailedPreconditionError(absl::StrCat(
          "'", target_.directory, "' is not the directory that rank ", ranks.job_rank(0),
          " has. Save checkpoints on a file system that all ranks share", storage_.unshared_hint));
    }
    // Listing a directory makes an NFS client forget the names that it has found missing there.
    for (fs::path path = SaveDirectory(); path.has_relative_path(); path = path.parent_path()) {
      const fs::directory_iterator listing(path, error);
    }
    absl::SleepFor(absl::Milliseconds(100));
  }
  return absl::OkStatus();
}

absl::StatusOr<int> DirectoryStore::FindLeader(const Lockstep& ranks) const {
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectory(SaveDirectory()));
  int leader = 0;
  while (leader < ranks.rank() && !std::ranges::binary_search(names, ShardFileName(id_, leader))) {
    ++leader;
  }
  return leader;
}

absl::Status DirectoryStore::Finish(Manifest& manifest, const PieceMap& map, FillPiece fill,
                                    Lockstep& ranks) {
  const bool leads = ranks.rank() == leader_;
  // From then on, another host's leader may have heard of no failure, and committed.
  bool may_be_committed = false;
  const auto prepare = [&]() -> absl::Status {
    const absl::StatusOr<Manifest::File> file = pieces_->Write(manifest, map, fill, ranks);
    pieces_.reset();
    SHARDLINE_RETURN_IF_ERROR(ranks.Agree(file.status()));
    SHARDLINE_ASSIGN_OR_RETURN(std::string text, CompleteManifest(manifest, *file, ranks));
    if (target_.node_local) {
      SHARDLINE_RETURN_IF_ERROR(CopyToMirrors(FileBytes(*file, map, ranks.rank()), ranks));
      SHARDLINE_ASSIGN_OR_RETURN(text, ranks.Broadcast(std::move(text)));
    }
    may_be_committed = target_.node_local;
    return ranks.Agree(leads ? WriteFile(Draft(), text) : absl::OkStatus());
  };
  if (absl::Status status = prepare(); !status.ok()) {
    return may_be_committed ? status : RollBack(std::move(status), ranks.rank());
  }
  SHARDLINE_RETURN_IF_ERROR(ranks.Agree(Commit(leads)));
  SHARDLINE_RETURN_IF_ERROR(
      ranks.Agree(leads && target_.latest ? WriteLatest() : absl::OkStatus()));
  if (leads) RemoveFiles(/*this_save=*/false, ranks);
  if (leads && target_.keep > 0) {
    RotateTags(calls_, target_.directory, target_.tag, ReadLatest().value_or(""), target_.keep,
               ranks);
  }
  return ranks.Agree(absl::OkStatus());
}

absl::Status DirectoryStore::CopyToMirrors(int64_t bytes, Lockstep& ranks) {
  SHARDLINE_ASSIGN_OR_RETURN(const Mirrors mirrors,
                             Mirrors::Plan(leader_, bytes, storage_.staging_bytes, ranks));
  if (mirrors.window_bytes() == 0) return absl::OkStatus();
  std::map<int, std::pair<std::shared_ptr<File>, Buffer>> files;
  const auto open = [&](int of, File::Mode mode) -> absl::Status {
    auto& [file, window] = files[of];
    SHARDLINE_ASSIGN_OR_RETURN(file, io_->Open(FileOf(of), mode, 0666));
    SHARDLINE_ASSIGN_OR_RETURN(window,
                               AllocateLocked(mirrors.window_bytes(), "a checkpoint's staging"));
    if (of != ranks.rank()) file->Lengthen(0, mirrors.bytes(of));
    return absl::OkStatus();
  };
  absl::Status status = open(ranks.rank(), File::Mode::kRead);
  for (const int source : mirrors.sources()) status.Update(open(source, File::Mode::kWrite));
  SHARDLINE_RETURN_IF_ERROR(ranks.Agree(status));

  const auto window = [&](int of, int64_t, int64_t size) {
    return files[of].second.Slice(0, size);
  };
  const auto move = [&](int of, int64_t offset, const Buffer& memory) -> absl::Status {
    const std::shared_ptr<File>& file = files[of].first;
    if (of == ranks.rank()) return io_->Read(file, offset, memory)->Synchronize();
    SHARDLINE_RETURN_IF_ERROR(io_->Write(file, offset, memory)->Synchronize());
    const int64_t end = offset + memory.size();
    const bool syncs =
        end == mirrors.bytes(of) || end / kMostCachedBytes > offset / kMostCachedBytes;
    return syncs ? io_->Sync(file)->Synchronize() : absl::OkStatus();
  };
  return mirrors.Copy(window, move, ranks);
}

absl::Status DirectoryStore::WriteFile(const std::string& path, std::string_view text) {
  SHARDLINE_RETURN_IF_ERROR(RemoveFile(calls_, path));
  SHARDLINE_ASSIGN_OR_RETURN(auto file, io_->Open(path, File::Mode::kWrite, 0666));
  SHARDLINE_RETURN_IF_ERROR(WriteBytes(*io_, file, 0, text));
  return io_->Sync(std::move(file))->Synchronize();
}

absl::Status DirectoryStore::Commit(bool leads) {
  if (leads) {
    SHARDLINE_RETURN_IF_ERROR(Rename(calls_, Draft(), SaveDirectory(kManifestName)));
    SHARDLINE_RETURN_IF_ERROR(SyncDirectory(calls_, SaveDirectory()));
    if (hidden_) SHARDLINE_RETURN_IF_ERROR(Rename(calls_, SaveDirectory(), PathOf(target_.tag)));
    hidden_ = false;
    SHARDLINE_RETURN_IF_ERROR(SyncDirectory(calls_, target_.directory));
  }
  for (const std::string& made : new_directories_) {
    SHARDLINE_RETURN_IF_ERROR(SyncDirectory(calls_, made + "/.."));
  }
  return absl::OkStatus();
}

absl::Status DirectoryStore::WriteLatest() {
  const std::string draft = PathOf(absl::StrCat(".", target_.tag, ".latest"));
  SHARDLINE_RETURN_IF_ERROR(WriteFile(draft, target_.tag));
  SHARDLINE_RETURN_IF_ERROR(Rename(calls_, draft, PathOf(std::string(kLatestName))));
  return SyncDirectory(calls_, target_.directory);
}

void DirectoryStore::RemoveFiles(bool this_save, Lockstep& ranks) {
  for (const std::string& name :
       ListDirectory(SaveDirectory()).value_or(std::vector<std::string>())) {
    const std::string_view id = IdOf(name);
    if (id.empty() ? hidden_ && name == kManifestName : (id == id_) == this_save) {
      RemoveFile(calls_, SaveDirectory(name)).IgnoreError();
      ranks.Tick().IgnoreError();  // Agree will return it.
    }
  }
}

absl::Status DirectoryStore::RollBack(absl::Status cause, int rank) {
  if ((rank != 0 && !target_.node_local) || id_.empty()) return cause;
  Lockstep alone;
  RemoveFiles(/*this_save=*/true, alone);
  if (hidden_) calls_.RemoveDirectory(SaveDirectory());
  return cause;
}

OpenStoredFile DirectoryStore::FilesOf(const std::string& tag) {
  return [io = io_, home = fs::path(PathOf(tag))](
             const std::string& name) -> absl::StatusOr<std::shared_ptr<StoredFile>> {
    SHARDLINE_ASSIGN_OR_RETURN(auto file, io->Open(home / name, File::Mode::kRead));
    return std::make_shared<DiskFile>(io, std::move(file));
  };
}

absl::StatusOr<std::string> DirectoryStore::ReadManifest(const std::string& tag) {
  auto text = ReadText(FilesOf(tag), kManifestName, 1024 * kMiB);
  std::error_code error;
  if (ErrnoOf(text.status()) != ENOENT || !fs::is_directory(PathOf(tag), error)) return text;
  return absl::NotFoundError(absl::StrCat(
      text.status().message(),
      ". If DeepSpeed wrote this checkpoint, convert it with `shardline checkpoint import`"));
}

absl::StatusOr<std::string> DirectoryStore::ReadLatest() {
  const std::string path = PathOf(std::string(kLatestName));
  const absl::StatusOr<std::string> text = ReadText(FilesOf(""), kLatestName, kPageBytes);
  if (ErrnoOf(text.status()) == ENOENT) return "";
  SHARDLINE_RETURN_IF_ERROR(text.status());
  std::string tag(absl::StripAsciiWhitespace(*text));
  if (const absl::Status status = CheckTag(tag); !status.ok()) {
    return absl::DataLossError(absl::StrCat("'", path, "' is damaged: ", status.message()));
  }
  if (std::error_code error; !fs::exists(PathOf(tag), error) && !error) {
    return absl::NotFoundError(absl::StrCat("'", path, "' names '", tag, "', which is missing"));
  }
  return tag;
}

absl::StatusOr<std::optional<CheckpointStore::Offer>> DirectoryStore::Look() {
  Offer offer = {target_.tag};
  if (offer.tag.empty()) {
    SHARDLINE_ASSIGN_OR_RETURN(offer.tag, ReadLatest());
  }
  std::error_code error;
  const fs::path home = PathOf(offer.tag);
  if (offer.tag.empty() || fs::status(home, error).type() == fs::file_type::not_found) {
    return std::nullopt;
  }
  SHARDLINE_ASSIGN_OR_RETURN(offer.manifest, ReadManifest(offer.tag));
  offer.time = fs::last_write_time(home / kManifestName, error).time_since_epoch().count();
  return offer;
}

// The same directory under the same kernel.
uint64_t DirectoryStore::Place(int rank) const {
  std::string boot;
  struct stat status = {};
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot) ||
      stat(target_.directory.c_str(), &status) != 0) {
    return rank;
  }
  return ChecksumOf(absl::StrCat(boot, " ", status.st_dev, " ", status.st_ino));
}

}  // namespace shardline
