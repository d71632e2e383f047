#include "comm/shm_channel.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/math.h"
#include "core/status_macros.h"
#include "core/vector_ops.h"

namespace shardline {
namespace {

using Kind = Collective::Kind;

constexpr int64_t kSlotsPerRank = 2;
constexpr int64_t kCacheLine = 64;

// Each turn is: write the own slot, pass a barrier, read the others'. Turns alternate between two
// sets of slots, so the next barrier also says that everyone has finished reading.
class ShmChannel final : public Channel {
 public:
  ShmChannel(std::shared_ptr<ShmBoard> board, int lane, Buffer staging)
      : board_(std::move(board)),
        lane_(lane),
        staging_(std::move(staging)),
        slot_bytes_(staging_.size() / (kSlotsPerRank * board_->size())),
        ops_(SupportedVectorOps().front()) {}

  int rank() const override { return board_->rank(); }
  int size() const override { return board_->size(); }

  void Abort() override {
    board_
        ->Fail(absl::CancelledError(absl::StrCat("rank ", rank(), " exited or closed its engine")))
        .IgnoreError();
  }

  absl::Status Run(const Collective& call) override {
    if (call.kind == Kind::kBarrier) return board_->Barrier(lane_, call.label);
    const bool scatters = call.kind == Kind::kAllToAll || call.kind == Kind::kReduceScatter;
    const int64_t stride = scatters ? part_bytes() : slot_bytes_;
    for (int64_t offset = 0; offset < call.bytes; offset += stride) {
      const int64_t bytes = std::min(stride, call.bytes - offset);
      turn_ ^= 1;
      Write(call, offset, bytes);
      SHARDLINE_RETURN_IF_ERROR(board_->Barrier(lane_, call.label));
      Read(call, offset, bytes);
    }
    return absl::OkStatus();
  }

 private:
  // Operations that send each rank something else divide the slot into a part for each.
  int64_t part_bytes() const { return slot_bytes_ / size(); }

  char* slot(int writer) const { return staging_.data() + (turn_ * size() + writer) * slot_bytes_; }
  char* part(int writer, int reader) const { return slot(writer) + reader * part_bytes(); }

  void Write(const Collective& call, int64_t offset, int64_t bytes) const {
    const char* send = static_cast<const char*>(call.send);
    if (call.kind == Kind::kAllGather) {
      std::memcpy(slot(rank()), send + offset, bytes);
    } else if (call.kind == Kind::kAllToAll || call.kind == Kind::kReduceScatter) {
      for (int peer = 0; peer < size(); ++peer) {
        std::memcpy(part(rank(), peer), send + peer * call.bytes + offset, bytes);
      }
    } else if (call.kind == Kind::kAllReduce || rank() == call.root) {
      std::memcpy(slot(rank()), static_cast<char*>(call.receive) + offset, bytes);
    }
  }

  void Read(const Collective& call, int64_t offset, int64_t bytes) const {
    char* receive = static_cast<char*>(call.receive) + offset;
    if (call.kind == Kind::kAllGather) {
      for (int peer = 0; peer < size(); ++peer) {
        const bool in_place = peer == rank() && receive - offset + peer * call.bytes == call.send;
        if (!in_place) std::memcpy(receive + peer * call.bytes, slot(peer), bytes);
      }
    } else if (call.kind == Kind::kAllToAll) {
      for (int peer = 0; peer < size(); ++peer) {
        std::memcpy(receive + peer * call.bytes, part(peer, rank()), bytes);
      }
    } else if (call.kind == Kind::kBroadcast) {
      if (rank() != call.root) std::memcpy(receive, slot(call.root), bytes);
    } else {
      ops_.sum({.first_row = {part(0, call.kind == Kind::kAllReduce ? 0 : rank())},
                .row_stride = slot_bytes_ / SizeOf(DType::kFloat32),
                .rows = size(),
                .to = reinterpret_cast<float*>(receive),
                .count = bytes / SizeOf(DType::kFloat32),
                .scale = call.average ? 1 / static_cast<float>(size()) : 1});
    }
  }

  const std::shared_ptr<ShmBoard> board_;
  const int lane_;
  const Buffer staging_;
  const int64_t slot_bytes_;
  const VectorOps ops_;
  int64_t turn_ = 0;
};

}  // namespace

int64_t ShmStagingBytes(int ranks, int64_t slot_bytes) {
  return kSlotsPerRank * ranks * RoundUp(slot_bytes, kCacheLine * ranks);
}

std::unique_ptr<Channel> MakeShmChannel(std::shared_ptr<ShmBoard> board, int lane, Buffer staging) {
  return std::make_unique<ShmChannel>(std::move(board), lane, std::move(staging));
}

}  // namespace shardline
