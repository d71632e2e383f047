// What a checkpoint's files must withstand. tests/checkpoint_test.py resumes training from them.

#include <array>
#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_replace.h"
#include "aio/directories.h"
#include "aio/faulty_system_calls.h"
#include "aio/test_files.h"
#include "comm/testing/test_ranks.h"
#include "core/base/status_macros.h"
#include "core/base/test_matchers.h"
#include "gtest/gtest.h"
#include "zero/checkpoint/checkpoint_format.h"
#include "zero/checkpoint/checkpoint_search.h"
#include "zero/checkpoint/checkpoint_writer.h"
#include "zero/checkpoint/test_power_cuts.h"

namespace shardline {
namespace {

using ::testing::AnyOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Call = FaultySystemCalls::Call;

constexpr int kRanks = 2;
constexpr int kAbsent = 0;
// Each piece has several blocks and chunks, and the last is not whole.
constexpr int64_t kPiece = 2 * kChecksumBlockBytes + 300;
constexpr int64_t kBytes = kRanks * kPiece - 7;

std::string_view Values(int generation) {
  static const std::array all = {Noise(kBytes, 0, 1), Noise(kBytes, 0, 2), Noise(kBytes, 0, 3)};
  return BytesOf(all.at(generation - 1));
}

CheckpointStorage Storage(std::shared_ptr<SystemCalls> calls = RealSystemCalls(),
                          IoOptions::Backend backend = IoOptions::THREADS) {
  CheckpointStorage storage = {.calls = std::move(calls)};
  storage.io.set_backend(backend);
  return storage;
}

absl::Status SaveOn(Lockstep& ranks, const CheckpointTarget& target, int generation,
                    const CheckpointStorage& storage, absl::Duration pause = absl::ZeroDuration()) {
  OwnPiece piece = {.piece_elements = kPiece, .place = ranks.rank()};
  Manifest::Array& array = piece.array;
  array.set_key("weight/w");
  array.set_dtype("U8");
  array.add_shape(kBytes);
  array.set_steps(generation);
  const std::string_view values = Values(generation);
  const auto fill = [&](const Manifest::Array&, int64_t offset, const Buffer& to) {
    absl::SleepFor(pause);
    values.copy(to.data(), to.size(), ranks.rank() * kPiece + offset);
    return absl::OkStatus();
  };
  SHARDLINE_ASSIGN_OR_RETURN(
      const auto writer, CheckpointWriter::Begin(target, {&piece, 1}, {}, storage, nullptr, ranks));
  return writer->Finish(fill, ranks);
}

absl::Status Save(const CheckpointTarget& target, int generation,
                  const CheckpointStorage& storage = Storage()) {
  std::array<absl::Status, kRanks> results;
  RunRanks({kRanks}, [&](Group group, TestDevice&, int rank) {
    Lockstep ranks(group.control.get(), "a save");
    results[rank] = SaveOn(ranks, target, generation, storage);
    EXPECT_OK(ranks.Agree(absl::OkStatus()));  // The group is still usable.
  });
  EXPECT_EQ(results[0], results[1]);
  return results[0];
}

// Of a checkpoint that is whole and has the right values.
absl::StatusOr<int> Generation(const std::string& directory,
                               const std::optional<std::string>& tag = std::nullopt,
                               const CheckpointStorage& storage = Storage()) {
  Lockstep alone;
  SHARDLINE_ASSIGN_OR_RETURN(const auto reader,
                             FindCheckpoint({directory, tag.value_or("")}, storage, alone));
  if (reader == nullptr) return kAbsent;
  SHARDLINE_RETURN_IF_ERROR(reader->Verify(0, 1, alone));
  const Manifest::Array& array = *reader->array("weight/w");
  std::string values(kBytes, '\0');
  SHARDLINE_RETURN_IF_ERROR(reader->Read(array, {}, 0, values));
  const auto generation = static_cast<int>(array.steps());
  EXPECT_TRUE(values == Values(generation));
  return generation;
}

int GenerationOrFail(const std::string& directory,
                     const std::optional<std::string>& tag = std::nullopt) {
  const absl::StatusOr<int> generation = Generation(directory, tag);
  EXPECT_OK(generation);
  return generation.value_or(-1);
}

// The tag that generation 1 has, if any. Generation 2 gets the tag "b".
class SaveTest : public testing::TestWithParam<const char*> {
 protected:
  static constexpr const char* kRun = "runs/first";

  static int old() { return *GetParam() == '\0' ? kAbsent : 1; }
  static int old_of_tag() { return *GetParam() == 'b' ? 1 : kAbsent; }

  static void SaveOld(const TestDirectory& root) {
    if (old() == kAbsent) return;
    ASSERT_OK(Save({root / kRun, GetParam()}, 1));
  }

  static void ExpectOldOrNew(const TestDirectory& root) {
    EXPECT_THAT(GenerationOrFail(root / kRun), AnyOf(old(), 2));
    EXPECT_THAT(GenerationOrFail(root / kRun, "b"), AnyOf(old_of_tag(), 2));
    EXPECT_EQ(GenerationOrFail(root / kRun, "a"), *GetParam() == 'a' ? 1 : kAbsent);
  }

  static void ExpectNextSaveTidies(const TestDirectory& root) {
    ASSERT_OK(Save({root / kRun, "b"}, 3));
    EXPECT_EQ(GenerationOrFail(root / kRun), 3);
    EXPECT_EQ(ListDirectory(root / kRun + "/b")->size(), kRanks + 1);
  }
};

TEST_P(SaveTest, APowerCutAtAnyCallLeavesTheOldCheckpointOrTheNew) {
  const TestDirectory root;
  SaveOld(root);
  const auto calls = std::make_shared<FaultySystemCalls>();
  PowerCuts cuts(root.path(), *calls);
  ASSERT_OK(Save({root / kRun, "b"}, 2, Storage(calls)));
  const PowerCuts::Image on_return = cuts.Cut(0);

  std::set<int> seen;
  int number = 0;
  for (const PowerCuts::Image& image : cuts.images()) {
    const TestDirectory after;
    PowerCuts::Write(image, after);
    ExpectOldOrNew(after);
    const int latest = GenerationOrFail(after / kRun);
    EXPECT_TRUE(image != on_return || latest == 2);
    seen.insert(latest);
    if (number++ % 4 == 0) ExpectNextSaveTidies(after);
  }
  EXPECT_THAT(seen, ElementsAre(old(), 2));
}

TEST_P(SaveTest, AFailureOfAnyCallReachesAllRanksAndLosesNothing) {
  const IoOptions::Backend backend = old() == kAbsent ? IoOptions::AUTO : IoOptions::THREADS;
  int failures = 0;
  for (int64_t n = 1; !HasFailure(); ++n) {
    SCOPED_TRACE(n);
    const TestDirectory root;
    SaveOld(root);
    const auto calls = std::make_shared<FaultySystemCalls>();
    calls->Fail(Call::kAny, n, EIO);
    const absl::Status status = Save({root / kRun, "b"}, 2, Storage(calls, backend));
    if (status.ok()) {
      EXPECT_EQ(GenerationOrFail(root / kRun), 2);
    } else {
      ++failures;
      EXPECT_THAT(status.message(), HasSubstr("Input/output error"));
      ExpectOldOrNew(root);
      ExpectNextSaveTidies(root);
    }
    if (calls->faults() == 0) break;
  }
  EXPECT_GT(failures, 20);
}

INSTANTIATE_TEST_SUITE_P(FirstNextAndOverwriting, SaveTest, testing::Values("", "a", "b"));

TEST(CheckpointTest, AFullDiskIsNamedAndItsSpaceGivenBack) {
  const TestDirectory root;
  ASSERT_OK(Save({root.path(), "a"}, 1));
  const auto calls = std::make_shared<FaultySystemCalls>();
  calls->Fail(Call::kWrite, 4, ENOSPC, FaultySystemCalls::kForever);
  EXPECT_THAT(Save({root.path(), "b"}, 2, Storage(calls)).message(),
              testing::AllOf(HasSubstr(root.path()), HasSubstr("No space left")));
  EXPECT_THAT(*ListDirectory(root.path()), ElementsAre("a", "latest"));
}

TEST(CheckpointTest, ProgressExtendsTheDeadline) {
  const TestDirectory root;
  RunRanks({.size = kRanks, .timeout_s = 3}, [&](Group group, TestDevice&, int rank) {
    Lockstep ranks(group.control.get(), "a save");
    // Its three blocks take longer than the deadline.
    const absl::Duration pause = absl::Seconds(1.2) * rank;
    EXPECT_OK(SaveOn(ranks, {root.path(), "a"}, 1, Storage(), pause));
  });
}

TEST(CheckpointTest, DamageAnywhereNamesItsFile) {
  const TestDirectory root;
  ASSERT_OK(Save({root.path(), "a"}, 1));
  ASSERT_OK(Save({root.path(), "foreign", false}, 2));
  const std::vector<std::string> names = *ListDirectory(root / "a");
  const std::vector<std::string> foreign = *ListDirectory(root / "foreign");
  for (size_t i = 0; i < names.size(); ++i) {
    const std::string path = root / "a/" + names[i];
    const std::string whole = ContentsOf(path);
    std::vector<std::string> damaged = {"", whole.substr(0, whole.size() - 1), whole + '\0'};
    if (names[i] != kManifestName) damaged.push_back(ContentsOf(root / "foreign/" + foreign[i]));
    for (size_t at = 0; at < whole.size(); at += 1 + at / 4) {
      damaged.emplace_back(whole)[at] = static_cast<char>(whole[at] ^ (1 << at % 8));
    }
    damaged.emplace_back(whole).back() ^= 1;
    for (const std::string& contents : damaged) {
      std::ofstream(path) << contents;
      EXPECT_THAT(Generation(root.path()).status().message(), HasSubstr(path));
    }
    std::filesystem::remove(path);
    EXPECT_THAT(Generation(root.path()).status().message(), HasSubstr(path));
    std::ofstream(path) << whole;
  }
  EXPECT_EQ(GenerationOrFail(root.path()), 1);
}

TEST(CheckpointTest, ThePartsOfAVerificationCoverEveryBlock) {
  const TestDirectory root;
  ASSERT_OK(Save({root.path(), "a"}, 1));
  const std::string path = root / "a/" + ListDirectory(root / "a")->back();
  const std::string whole = ContentsOf(path);
  for (int64_t at = kPageBytes; at < std::ssize(whole); at += kChecksumBlockBytes) {
    std::string damaged = whole;
    damaged[at] ^= 1;
    std::ofstream(path) << damaged;
    const auto reader = *OpenCheckpoint(root.path(), Storage());
    for (const int parts : {1, 2, 3, 7}) {
      int failed = 0;
      Lockstep alone;
      for (int part = 0; part < parts; ++part)
        failed += reader->Verify(part, parts, alone).ok() ? 0 : 1;
      EXPECT_EQ(failed, 1) << at << " in " << parts;
    }
  }
}

TEST(CheckpointTest, NoReadGoesUnchecked) {
  const TestDirectory root;
  ASSERT_OK(Save({root.path(), "a"}, 1));
  for (int64_t n = 1;; ++n) {
    const auto calls = std::make_shared<FaultySystemCalls>();
    calls->FlipBit(n);
    // It compares the values if it succeeds, as it may when the bit is in a page's padding.
    const bool ok = Generation(root.path(), "a", Storage(calls)).ok();
    if (calls->faults() > 0) continue;
    EXPECT_TRUE(ok);
    EXPECT_GT(n, 8);
    break;
  }
}

TEST(CheckpointTest, AManifestWithTheRightChecksumIsStillChecked) {
  const TestDirectory root;
  ASSERT_OK(Save({root.path(), "a"}, 1));
  const std::string text = ContentsOf(root / "a/" + std::string(kManifestName));
  const auto refusal = [&](const auto& change) {
    Manifest manifest = *DecodeManifest(text, "m");
    change(manifest, *manifest.mutable_arrays(0), *manifest.mutable_cuts(0)->mutable_regions(0));
    return std::string(DecodeManifest(EncodeManifest(manifest), "m").status().message());
  };
#define EXPECT_REFUSED(change, why)                                                         \
  EXPECT_THAT(refusal([]([[maybe_unused]] Manifest& m, [[maybe_unused]] Manifest::Array& a, \
                         [[maybe_unused]] Manifest::Region& r) { change; }),                \
              HasSubstr(why))
  EXPECT_REFUSED(m.mutable_files(0)->set_name("../x"), "../x");
  EXPECT_REFUSED(a.add_shape(INT64_MAX), "shape");
  EXPECT_REFUSED(a.set_dtype("F7"), "F7");
  EXPECT_REFUSED(a.set_cut(1), "no cut");
  EXPECT_REFUSED(a.set_shape(0, kBytes + 5), "leave out 5 of");
  EXPECT_REFUSED(a.set_shape(0, kBytes - 1), "does not fit");
  EXPECT_REFUSED(r.mutable_dimensions(0)->add_bounds(1), "does not fit");
  EXPECT_REFUSED(*m.mutable_cuts(0)->add_regions() = r, "overlap");
  EXPECT_REFUSED(r.set_piece_elements(0), "outside");
  EXPECT_REFUSED(r.set_piece_elements(kBytes), "more files");
  EXPECT_REFUSED(r.mutable_files()->set_bounds(0, 1), "outside");
  EXPECT_REFUSED(r.mutable_files()->set_bounds(1, 3), "outside");
  EXPECT_REFUSED(r.mutable_files()->set_bounds(1, 1); r.mutable_files()->add_bounds(0);
                 r.mutable_files()->add_bounds(1), "one file");
#undef EXPECT_REFUSED
  const std::string newer = absl::StrReplaceAll(text, {{"version 2", "version 3"}});
  EXPECT_THAT(DecodeManifest(newer, "m").status().message(), HasSubstr("Upgrade"));
}

}  // namespace
}  // namespace shardline
