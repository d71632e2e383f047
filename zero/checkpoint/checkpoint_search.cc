#include "zero/checkpoint/checkpoint_search.h"

#include <algorithm>
#include <cerrno>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "aio/disk_error.h"
#include "aio/settings.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "zero/checkpoint/checkpoint_format.h"
#include "zero/checkpoint/directory_store.h"
#include "zero/checkpoint/file_service.h"

namespace shardline {
namespace {

using Offer = CheckpointStore::Offer;
using HeldFiles = std::map<int, std::shared_ptr<StoredFile>>;

class RemoteFile final : public StoredFile {
 public:
  RemoteFile(std::shared_ptr<FileService> service, int holder, int file, int64_t bytes)
      : service_(std::move(service)), holder_(holder), file_(file), bytes_(bytes) {}

  absl::StatusOr<int64_t> Size() const override { return bytes_; }
  EventPtr Read(int64_t offset, Buffer to) override {
    return service_->Read(holder_, file_, offset, std::move(to));
  }

 private:
  const std::shared_ptr<FileService> service_;
  const int holder_;
  const int file_;
  const int64_t bytes_;
};

// Collective. The newest offer of any rank. An error counts only if no rank has one.
absl::StatusOr<std::optional<Offer>> Newest(const absl::StatusOr<std::optional<Offer>>& own,
                                            Lockstep& ranks) {
  const Offer offer = own.value_or(std::nullopt).value_or(Offer{.time = INT64_MIN});
  SHARDLINE_ASSIGN_OR_RETURN(const auto times, ranks.Exchange<int64_t>({&offer.time, 1}));
  const auto root = static_cast<int>(std::ranges::max_element(times) - times.begin());
  if (times[root] == INT64_MIN) {
    SHARDLINE_RETURN_IF_ERROR(ranks.Agree(own.status()));
    return std::nullopt;
  }
  Offer newest;
  SHARDLINE_ASSIGN_OR_RETURN(newest.tag, ranks.Broadcast(offer.tag, root));
  SHARDLINE_ASSIGN_OR_RETURN(newest.manifest, ranks.Broadcast(offer.manifest, root));
  return newest;
}

// Ranks that see the same files share them out. A file goes to the rank of its own number if that
// is one of them, since with the same ranks as before that is the one that reads it.
std::vector<int> ShareOf(const std::vector<uint64_t>& places, int rank, int files) {
  std::vector<int> members;
  for (int other = 0; other < std::ssize(places); ++other) {
    if (places[other] == places[rank]) members.push_back(other);
  }
  std::vector<int> share;
  for (int file = 0; file < files; ++file) {
    const bool has_own = std::ranges::binary_search(members, file);
    if ((has_own ? file : members[file % members.size()]) == rank) share.push_back(file);
  }
  return share;
}

// The good copies in this rank's share. `damage` gets the first fault of the others.
HeldFiles VerifyShare(CheckpointReader& reader, const OpenStoredFile& open,
                      const std::vector<int>& share, absl::Status& damage, Lockstep& ranks) {
  HeldFiles held;
  for (const int file : share) {
    auto opened = open(reader.manifest().files(file).name());
    if (absl::IsNotFound(opened.status()) || ErrnoOf(opened.status()) == ENOENT) continue;
    const absl::Status status = opened.ok() ? reader.VerifyFile(file, ranks) : opened.status();
    if (status.ok()) held[file] = *std::move(opened);
    damage.Update(status);
  }
  return held;
}

// Collective. For each file a rank that holds it, which is this one where it can be, or else -1.
absl::StatusOr<std::vector<int>> FindHolders(const HeldFiles& held, int files, Lockstep& ranks) {
  const int64_t width = CeilDiv(files, 8);
  std::vector<uint8_t> own(width);
  for (const auto& [file, _] : held) own[file / 8] |= 1 << (file % 8);
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<uint8_t> all, ranks.Exchange<uint8_t>(own));
  std::vector<int> holders(files, -1);
  for (int file = 0; file < files; ++file) {
    for (int distance = 0; distance < ranks.size() && holders[file] < 0; ++distance) {
      const int rank = (ranks.rank() + distance) % ranks.size();
      if ((all[rank * width + file / 8] >> (file % 8) & 1) != 0) holders[file] = rank;
    }
  }
  return holders;
}

// Collective. Has `reader`, which has only this rank's files, take each from a rank that holds it.
absl::Status JoinCopies(CheckpointReader& reader, const OpenStoredFile& open, uint64_t place,
                        const CheckpointStorage& storage, Lockstep& ranks, Channel* background) {
  const int files = reader.manifest().files_size();
  SHARDLINE_ASSIGN_OR_RETURN(const auto places, ranks.Exchange<uint64_t>({&place, 1}));
  absl::Status damage;
  const HeldFiles held =
      VerifyShare(reader, open, ShareOf(places, ranks.rank(), files), damage, ranks);
  SHARDLINE_RETURN_IF_ERROR(ranks.Agree(absl::OkStatus()));
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<int> holders, FindHolders(held, files, ranks));
  if (const int64_t lost = std::ranges::count(holders, -1); lost > 0) {
    const absl::Status first_damage = ranks.Agree(damage);
    return absl::DataLossError(absl::StrCat(
        "'", reader.path(), "' is not whole: no host has a good copy of the shards of ", lost,
        " of its ", files, " ranks, such as rank ",
        std::ranges::find(holders, -1) - holders.begin(), first_damage.ok() ? "" : ". ",
        first_damage.message()));
  }

  std::shared_ptr<FileService> service;
  if (ranks.size() > 1) {
    if (background == nullptr) {
      return absl::InvalidArgumentError("the group has no channel for other ranks' files");
    }
    SHARDLINE_ASSIGN_OR_RETURN(const IoSettings io, IoSettings::From(storage.io));
    service =
        std::make_shared<FileService>(*background, held, storage.staging_bytes / 4, io.timeout);
  }
  std::map<std::string, std::shared_ptr<StoredFile>> named;
  for (int file = 0; file < files; ++file) {
    named[reader.manifest().files(file).name()] =
        held.contains(file)
            ? held.at(file)
            : std::make_shared<RemoteFile>(service, holders[file], file, reader.FileBytes(file));
  }
  // A rank that has all the files must still serve the others.
  reader.UseVerified(
      [named = std::move(named), service](const std::string& name) { return named.at(name); });
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<CheckpointReader>> FindCheckpoint(const CheckpointTarget& target,
                                                                 const CheckpointStorage& storage,
                                                                 Lockstep& ranks,
                                                                 Channel* background) {
  const std::string asked = target.tag.empty() ? "none" : absl::StrCat("'", target.tag, "'");
  SHARDLINE_ASSIGN_OR_RETURN(const std::string first, ranks.Broadcast(asked));
  absl::Status status = target.tag.empty() ? absl::OkStatus() : CheckTag(target.tag);
  if (asked != first) {
    status.Update(absl::InvalidArgumentError(
        absl::StrCat("the tag is ", asked, ", but ", first, " on rank ", ranks.job_rank(0))));
  }
  const std::unique_ptr<CheckpointStore> store = MakeStore(target, storage);
  status.Update(store->Start());
  SHARDLINE_RETURN_IF_ERROR(ranks.Agree(status));

  // In a shared directory, the other ranks' caches may have an older manifest.
  const bool is_shared = target.memory == nullptr && !target.node_local;
  absl::StatusOr<std::optional<Offer>> own = std::nullopt;
  if (ranks.rank() == 0 || !is_shared) own = store->Look();
  if (own.ok() && own->has_value() && !is_shared) {
    const std::string path = absl::StrCat(store->PathOf((*own)->tag), "/", kManifestName);
    if (const auto sound = DecodeManifest((*own)->manifest, path); !sound.ok())
      own = sound.status();
  }
  SHARDLINE_ASSIGN_OR_RETURN(const std::optional<Offer> found, Newest(own, ranks));
  if (!found.has_value()) return nullptr;
  const OpenStoredFile open = store->FilesOf(found->tag);
  SHARDLINE_ASSIGN_OR_RETURN(auto reader, CheckpointReader::Create(store->PathOf(found->tag),
                                                                   found->manifest, open, storage));
  if (!is_shared) {
    SHARDLINE_RETURN_IF_ERROR(
        JoinCopies(*reader, open, store->Place(ranks.rank()), storage, ranks, background));
  }
  return reader;
}

absl::StatusOr<std::unique_ptr<CheckpointReader>> OpenCheckpoint(const std::string& path,
                                                                 const CheckpointStorage& storage) {
  DirectoryStore store({path}, storage);
  SHARDLINE_RETURN_IF_ERROR(store.Start());
  SHARDLINE_ASSIGN_OR_RETURN(const std::string tag, store.ReadLatest());
  SHARDLINE_ASSIGN_OR_RETURN(const std::string manifest, store.ReadManifest(tag));
  return CheckpointReader::Create(store.PathOf(tag), manifest, store.FilesOf(tag), storage);
}

}  // namespace shardline
