#include "zero/checkpoint/checkpoint_writer.h"

#include <string>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"
#include "zero/checkpoint/checkpoint_format.h"

namespace shardline {
namespace {

absl::Status CheckTarget(const CheckpointTarget& target) {
  if (target.memory == nullptr &&
      (target.directory.empty() || target.directory.find('\0') != std::string::npos)) {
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

absl::StatusOr<std::unique_ptr<CheckpointWriter>> CheckpointWriter::Begin(
    const CheckpointTarget& target, std::span<const OwnPiece> pieces,
    const std::optional<Manifest::LossScale>& loss_scale, const CheckpointStorage& storage,
    Device* device, Lockstep& ranks) {
  auto writer = absl::WrapUnique(new CheckpointWriter());
  SHARDLINE_ASSIGN_OR_RETURN(writer->manifest_, AgreeOnContents(target, pieces, ranks));
  SHARDLINE_ASSIGN_OR_RETURN(writer->map_, PieceMap::Create(writer->manifest_, ranks.size()));
  if (loss_scale.has_value()) *writer->manifest_.mutable_loss_scale() = *loss_scale;
  writer->store_ = MakeStore(target, storage);
  SHARDLINE_RETURN_IF_ERROR(ranks.Agree(writer->store_->Start()));
  SHARDLINE_RETURN_IF_ERROR(writer->store_->Begin(writer->map_, device, ranks));
  return writer;
}

}  // namespace shardline
