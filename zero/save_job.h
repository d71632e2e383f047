#ifndef SHARDLINE_ZERO_SAVE_JOB_H_
#define SHARDLINE_ZERO_SAVE_JOB_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/device/stream.h"
#include "zero/checkpoint/checkpoint_storage.h"
#include "zero/checkpoint/checkpoint_writer.h"
#include "zero/optimizer/optimizer.h"
#include "zero/state/context.h"
#include "zero/state/host_access.h"
#include "zero/weights/weights.h"

namespace shardline {

struct SaveRequest {
  // The same on the data ranks of a part, but for the regions of experts. A parameter that is not
  // listed is left out, and one that is a duplicate is left to the part that has it first.
  struct Param {
    ParamId id;
    std::string name;
    std::vector<int64_t> shape;  // Of the whole tensor.
    ArrayRegion region;          // What the engine has of that. Empty for all.
  };

  // An array of the caller's, or this rank's piece of one. The last three fields are OwnPiece's.
  struct Attachment {
    std::string key;    // A kind, a '/' and a name.
    std::string dtype;  // As in safetensors.
    std::vector<int64_t> shape;
    Buffer bytes;  // On the host. They must not change until the save has ended.
    ArrayRegion region;
    int64_t piece_elements = 0;
    int place = 0;
  };

  CheckpointTarget target;
  std::vector<Param> params;
  std::vector<Attachment> attachments;
  CheckpointStorage storage;
  bool in_background = false;
};

// One save of the state of an engine's whole mesh. It reads the shards where they rest, so they
// must not change until Wait has returned.
class SaveJob {
 public:
  // Collective, with idle streams. Refuses a target that not all ranks can use.
  static absl::StatusOr<std::unique_ptr<SaveJob>> Begin(const Context& context, Weights& weights,
                                                        Optimizer& optimizer, SaveRequest request);

  // Collective. Does the rest within the call.
  absl::Status Run();
  // Collective. Does it on a thread. The caller may write whole weights at any time, so this rank's
  // shards of those are copied first. If any rank lacks the `room`, all wait and return false.
  bool Start(int64_t room);
  // May be called again, and gives the same result.
  absl::Status Wait();

 private:
  SaveJob(const Context& context, HostAccess access)
      : context_(context), access_(std::move(access)) {}

  // Both add this rank's pieces to `pieces`.
  absl::Status Describe(const SaveRequest& request, Weights& weights, Optimizer& optimizer,
                        std::vector<OwnPiece>& pieces);
  absl::Status Attach(SaveRequest& request, std::vector<OwnPiece>& pieces);
  bool CopyWholeWeights(int64_t room);
  // As FillPiece. A coded shard is taken apart into its codes and its scales.
  absl::Status Fill(const Manifest::Array& array, int64_t offset, const Buffer& to);
  absl::Status Finish(Channel& channel);

  const Context& context_;
  HostAccess access_;
  std::map<std::string, Shard> shards_;  // By key.
  std::vector<Shard*> whole_weights_;
  std::vector<SaveRequest::Attachment> attachments_;
  Buffer copies_;
  Buffer coded_;  // What coded shards pass through.
  std::unique_ptr<CheckpointWriter> writer_;
  std::unique_ptr<Stream> thread_;  // Last, so that its work ends before the rest goes.
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_SAVE_JOB_H_
