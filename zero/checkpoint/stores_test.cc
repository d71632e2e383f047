// Checkpoints of which no rank sees all the files: in memory, and on the hosts' own disks.

#include <sys/mman.h>

#include <array>
#include <functional>
#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "aio/test_files.h"
#include "comm/testing/test_ranks.h"
#include "core/base/file_descriptor.h"
#include "core/base/status_macros.h"
#include "core/base/test_matchers.h"
#include "gtest/gtest.h"
#include "zero/checkpoint/checkpoint_format.h"
#include "zero/checkpoint/checkpoint_search.h"
#include "zero/checkpoint/checkpoint_writer.h"
#include "zero/checkpoint/memory_file.h"

namespace shardline {
namespace {

using ::testing::HasSubstr;

// The first host has two ranks, so the second keeps two mirrors.
constexpr std::array kHosts = {0, 0, 1, 2};
constexpr int kRanks = kHosts.size();
constexpr int64_t kPiece = 2 * kChecksumBlockBytes + 300;
constexpr int64_t kBytes = kRanks * kPiece - 7;

// Its parameter says whether the checkpoints are in memory.
class StoresTest : public testing::TestWithParam<bool> {
 protected:
  StoresTest() {
    for (int host = 0; host <= kHosts.back(); ++host) Replace(host);
    storage_.io.set_backend(IoOptions::THREADS);
  }

  void Replace(int host) {
    ++lives_;
    for (int rank = 0; rank < kRanks; ++rank) {
      if (kHosts[rank] != host) continue;
      targets_[rank] = {absl::StrCat(root_.path(), "/", lives_), "a", true, true};
      if (!GetParam()) continue;
      const FileDescriptor file(memfd_create("test", 0));
      targets_[rank].memory = *MemoryFile::Open(absl::StrCat("/proc/self/fd/", file.get()));
      targets_[rank].host = host;
    }
  }

  // Gives rank 0's result, whose code must be the same on all ranks.
  static absl::Status OnRanks(const std::function<absl::Status(Group&, Lockstep&)>& body) {
    std::array<absl::Status, kRanks> results;
    RunRanks({kRanks}, [&](Group group, TestDevice&, int rank) {
      Lockstep ranks(group.control.get(), "a test");
      results[rank] = body(group, ranks);
      EXPECT_OK(ranks.Agree(absl::OkStatus()));  // The group is still usable.
    });
    for (const absl::Status& result : results) EXPECT_EQ(result.code(), results[0].code());
    return results[0];
  }

  absl::Status Save(int seed, int failing_rank = -1) {
    const Buffer values = Noise(kBytes, 0, seed);
    return OnRanks([&](Group&, Lockstep& ranks) -> absl::Status {
      OwnPiece piece = {.piece_elements = kPiece, .place = ranks.rank()};
      piece.array.set_key("weight/w");
      piece.array.set_dtype("U8");
      piece.array.add_shape(kBytes);
      const auto fill = [&](const Manifest::Array&, int64_t offset, const Buffer& to) {
        BytesOf(values).copy(to.data(), to.size(), ranks.rank() * kPiece + offset);
        return ranks.rank() == failing_rank ? absl::InternalError("no shard") : absl::OkStatus();
      };
      SHARDLINE_ASSIGN_OR_RETURN(const auto writer,
                                 CheckpointWriter::Begin(targets_[ranks.rank()], {&piece, 1}, {},
                                                         storage_, nullptr, ranks));
      return writer->Finish(fill, ranks);
    });
  }

  // Every rank reads all of it, and so asks each of the others.
  absl::Status Load(int seed) {
    const Buffer expected = Noise(kBytes, 0, seed);
    return OnRanks([&](Group& group, Lockstep& ranks) -> absl::Status {
      SHARDLINE_ASSIGN_OR_RETURN(const auto reader, FindCheckpoint(targets_[ranks.rank()], storage_,
                                                                   ranks, group.background.get()));
      if (reader == nullptr) return absl::NotFoundError("absent");
      std::string values(kBytes, '\0');
      const absl::Status status = reader->Read(*reader->array("weight/w"), {}, 0, values);
      EXPECT_TRUE(values == BytesOf(expected));
      return ranks.Agree(status);
    });
  }

  const TestDirectory root_;
  // So little that each file takes several exchanges.
  CheckpointStorage storage_ = {.staging_bytes = 3 * kChecksumBlockBytes};
  std::array<CheckpointTarget, kRanks> targets_;
  int lives_ = 0;
};

TEST_P(StoresTest, AnyOneHostMayBeLost) {
  EXPECT_EQ(Load(1), absl::NotFoundError("absent"));
  for (int host = 0; host <= kHosts.back(); ++host) {
    ASSERT_OK(Save(host + 1));
    Replace(host);
    EXPECT_OK(Load(host + 1));
  }
}

TEST_P(StoresTest, AHostAndTheNextAreTooMany) {
  ASSERT_OK(Save(1));
  Replace(0);
  Replace(1);
  const absl::Status status = Load(1);
  EXPECT_EQ(status.code(), absl::StatusCode::kDataLoss);
  EXPECT_THAT(status.message(), HasSubstr("the shards of 2 of its 4 ranks, such as rank 0"));
}

// On a disk the old one stays. A caller with memory has the old one in another file.
TEST_P(StoresTest, AFailedSaveLeavesNoMixture) {
  ASSERT_OK(Save(1));
  EXPECT_THAT(Save(2, /*failing_rank=*/2).message(), HasSubstr("on rank 2: no shard"));
  EXPECT_EQ(Load(1), GetParam() ? absl::NotFoundError("absent") : absl::OkStatus());
}

TEST_P(StoresTest, ARankThatLeavesEndsTheOthersReads) {
  ASSERT_OK(Save(1));
  ASSERT_OK(OnRanks([&](Group& group, Lockstep& ranks) -> absl::Status {
    SHARDLINE_ASSIGN_OR_RETURN(auto reader, FindCheckpoint(targets_[ranks.rank()], storage_, ranks,
                                                           group.background.get()));
    if (ranks.rank() == 1) reader.reset();
    SHARDLINE_RETURN_IF_ERROR(ranks.Agree(absl::OkStatus()));
    if (reader == nullptr) return absl::OkStatus();
    std::string values(kBytes, '\0');
    EXPECT_THAT(reader->Read(*reader->array("weight/w"), {}, 0, values).message(),
                HasSubstr("rank 1 has left"));
    return absl::OkStatus();
  }));
}

INSTANTIATE_TEST_SUITE_P(Stores, StoresTest, testing::Bool());

}  // namespace
}  // namespace shardline
