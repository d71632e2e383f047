// Arrays that are saved in one set of regions, and read in another.

#include "zero/checkpoint/regions.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "aio/faulty_system_calls.h"
#include "aio/test_files.h"
#include "comm/testing/test_ranks.h"
#include "core/base/status_macros.h"
#include "core/base/test_matchers.h"
#include "gtest/gtest.h"
#include "zero/checkpoint/checkpoint_format.h"
#include "zero/checkpoint/checkpoint_search.h"
#include "zero/checkpoint/checkpoint_writer.h"

namespace shardline {
namespace {

using ::testing::HasSubstr;
using Shape = std::vector<int64_t>;
using Pieces = std::vector<std::vector<OwnPiece>>;  // By rank.

Manifest::Array MakeArray(const std::string& name, const Shape& shape) {
  Manifest::Array array;
  array.set_key("weight/" + name);
  array.set_dtype("I32");
  array.mutable_shape()->Assign(shape.begin(), shape.end());
  return array;
}

// Each element's value is its flat place in the whole array.
std::vector<int32_t> ValuesOf(const Manifest::Array& array, const ArrayRegion& given) {
  const ArrayRegion region = given.empty() ? WholeRegion(array.shape()) : given;
  std::vector<int32_t> values = {0};
  for (int d = 0; d < array.shape_size(); ++d) {
    std::vector<int32_t> next;
    for (const int32_t outer : values) {
      for (const auto& [begin, end] : region[d]) {
        for (int64_t i = begin; i < end; ++i) {
          next.push_back(static_cast<int32_t>(outer * array.shape(d) + i));
        }
      }
    }
    values = std::move(next);
  }
  return values;
}

void SavePieces(const std::string& directory, const Pieces& pieces) {
  RunRanks({static_cast<int>(pieces.size())}, [&](Group group, TestDevice&, int rank) {
    Lockstep ranks(group.control.get(), "a save");
    const auto fill = [&](const Manifest::Array& array, int64_t offset, const Buffer& to) {
      const auto piece = std::ranges::find(pieces[rank], array.key(),
                                           [](const OwnPiece& own) { return own.array.key(); });
      const std::vector<int32_t> values = ValuesOf(array, piece->region);
      std::memcpy(to.data(), &values[piece->place * piece->piece_elements + offset / 4], to.size());
      return absl::OkStatus();
    };
    const auto writer =
        CheckpointWriter::Begin({directory, "a"}, pieces[rank], {}, {}, nullptr, ranks);
    ASSERT_OK(writer);
    EXPECT_OK((*writer)->Finish(fill, ranks));
  });
}

absl::StatusOr<std::vector<int32_t>> ReadValues(CheckpointReader& reader,
                                                const Manifest::Array& array,
                                                const ArrayRegion& region, int64_t first,
                                                int64_t count) {
  std::vector<int32_t> values(count, -1);
  SHARDLINE_RETURN_IF_ERROR(reader.Read(
      array, region, first, {reinterpret_cast<char*>(values.data()), 4 * values.size()}));
  return values;
}

class RandomRegions {
 public:
  explicit RandomRegions(uint32_t seed) : random_(seed) {}

  int Below(int64_t bound) { return static_cast<int>(random_() % bound); }

  // Deals the indices of a dimension out in ranges, which come in any order.
  std::pair<ArrayRegion, ArrayRegion> Split(const ArrayRegion& region) {
    if (region.empty()) return {};
    std::pair halves(region, region);
    const int d = Below(std::ssize(region));
    halves.first[d].clear();
    halves.second[d].clear();
    for (auto [begin, end] : region[d]) {
      for (int64_t length = 0; begin < end; begin += length) {
        length = 1 + Below(end - begin);
        (Below(2) == 0 ? halves.first : halves.second)[d].emplace_back(begin, begin + length);
      }
    }
    Shuffle(halves.first[d]);
    return halves;
  }

  // Regions that cover the array, each cut among some of the ranks.
  void Deal(const Manifest::Array& array, Pieces& pieces) {
    std::vector<int> ranks(pieces.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    Shuffle(ranks);
    const std::function<void(const ArrayRegion&, std::span<int>)> deal = [&](const auto& region,
                                                                             auto own) {
      if (own.size() > 1 && !region.empty() && Below(4) > 0) {
        const auto [first, second] = Split(region);
        const int middle = 1 + Below(std::ssize(own) - 1);
        deal(first, own.first(middle));
        deal(second, own.subspan(middle));
        return;
      }
      const int64_t length = CeilDiv(ElementsOf(region), std::ssize(own)) + 1 + Below(9);
      for (int i = 0; i < std::ssize(own); ++i)
        pieces[own[i]].push_back({array, region, length, i});
    };
    deal(WholeRegion(array.shape()), ranks);
  }

 private:
  template <typename T>
  void Shuffle(std::vector<T>& items) {
    std::shuffle(items.begin(), items.end(), random_);
  }

  std::mt19937 random_;
};

TEST(RegionsTest, AnyRangeOfAnyRegionIsReadFromAnyOthers) {
  for (const int ranks : {1, 3, 6}) {
    SCOPED_TRACE(ranks);
    RandomRegions random(ranks);
    Pieces pieces(ranks);
    for (int i = 0; i < 150; ++i) {
      Shape shape(random.Below(5));
      for (int64_t& extent : shape) extent = random.Below(9) + (i % 10 == 0 ? 0 : 1);
      if (i % 50 == 1) shape = {3, 301, 157};  // It has several blocks in each file.
      random.Deal(MakeArray(absl::StrCat(i), shape), pieces);
    }
    const TestDirectory root;
    SavePieces(root.path(), pieces);
    const auto reader = *OpenCheckpoint(root.path(), {.staging_bytes = 1});
    ASSERT_EQ(reader->manifest().arrays_size(), 150);
    for (const Manifest::Array& array : reader->manifest().arrays()) {
      ArrayRegion region = WholeRegion(array.shape());
      for (int i = 0; i < 4; ++i, region = random.Split(region).first) {
        const std::vector<int32_t> all = ValuesOf(array, region);
        const int64_t first = i % 2 == 0 ? 0 : random.Below(std::ssize(all) + 1);
        const int64_t left = std::ssize(all) - first;
        const int64_t count = i % 2 == 0 ? left : random.Below(left + 1);
        const auto values = ReadValues(*reader, array, region, first, count);
        ASSERT_OK(values);
        ASSERT_TRUE(std::ranges::equal(*values, std::span(all).subspan(first, count)))
            << array.key();
      }
    }
  }
}

TEST(RegionsTest, ShortRunsShareTheirReads) {
  const Manifest::Array whole = MakeArray("w", {100'000, 4});
  const TestDirectory root;
  SavePieces(root.path(), {{{whole, {}}}});
  const auto calls = std::make_shared<FaultySystemCalls>();
  CheckpointStorage storage = {.calls = calls};
  storage.io.set_backend(IoOptions::THREADS);
  const auto reader = *OpenCheckpoint(root.path(), storage);
  // There are 25 blocks, and a run for every row.
  calls->Fail(FaultySystemCalls::Call::kRead, 25, EIO, FaultySystemCalls::kForever);
  const ArrayRegion column = {{{0, 100'000}}, {{2, 3}}};
  const auto values = ReadValues(*reader, *reader->array("weight/w"), column, 0, 100'000);
  ASSERT_OK(values);
  EXPECT_TRUE(*values == ValuesOf(whole, column));
  EXPECT_THAT(ReadValues(*reader, whole, {{{0, 1}}, {{3, 5}}}, 0, 2).status().message(),
              HasSubstr("no such region"));
}

TEST(RegionsTest, OnlyTheArrayWithAnUnknownEncodingIsRefused) {
  Manifest::Array encoded = MakeArray("codes", {128});
  encoded.mutable_encoding()->set_name("later");
  encoded.mutable_encoding()->set_block_elements(64);
  encoded.mutable_encoding()->add_companions("weight/scales");
  const TestDirectory root;
  SavePieces(root.path(), {{{encoded, {}}, {MakeArray("scales", {2}), {}}}});
  const auto reader = *OpenCheckpoint(root.path(), {});
  Lockstep alone;
  EXPECT_OK(reader->Verify(0, 1, alone));
  EXPECT_OK(ReadValues(*reader, *reader->array("weight/scales"), {}, 0, 2));
  EXPECT_THAT(ReadValues(*reader, *reader->array("weight/codes"), {}, 0, 1).status().message(),
              HasSubstr("the encoding 'later', which this release cannot read"));
}

absl::StatusOr<Manifest> Merge(const Pieces& pieces) {
  std::vector<std::string> reports;
  for (const std::vector<OwnPiece>& own : pieces) {
    SHARDLINE_ASSIGN_OR_RETURN(reports.emplace_back(), ReportPieces(own));
  }
  return MergeReports(reports, [](int rank) { return rank + 10; });
}

TEST(RegionsTest, PiecesThatAreNotEveryElementOnceAreRefused) {
  const Manifest::Array w = MakeArray("w", {4, 6});
  const auto columns = [&](int64_t begin, int64_t end) {
    return std::vector<OwnPiece>{{w, {{{0, 4}}, {{begin, end}}}}};
  };
  const auto refusal = [](const Pieces& pieces) {
    return std::string(Merge(pieces).status().message());
  };
  EXPECT_EQ(refusal({columns(0, 2), columns(2, 6)}), "");
  EXPECT_THAT(refusal({columns(0, 6), columns(0, 6)}), HasSubstr("twice: rank 10 and rank 11"));
  EXPECT_THAT(refusal({columns(0, 3), columns(2, 6)}), HasSubstr("overlap"));
  EXPECT_THAT(refusal({columns(0, 2), columns(3, 6)}), HasSubstr("leave out 4 of its 24"));
  EXPECT_THAT(refusal({columns(0, 2), columns(2, 7)}), HasSubstr("does not fit"));
  EXPECT_THAT(refusal({columns(0, 6), {{MakeArray("w", {24}), {}}}}), HasSubstr("another on"));
  for (const int place : {0, 1}) {
    EXPECT_THAT(refusal({{{w, {}, 12, place}}, {}}), HasSubstr("rank 10"));
  }
}

TEST(RegionsTest, TheManifestDoesNotGrowWithRanksTimesArrays) {
  const auto size = [](int tensor_size, int data_ranks, int arrays) {
    Pieces pieces(static_cast<size_t>(tensor_size) * data_ranks);
    const int64_t width = 8192 / tensor_size;
    for (int rank = 0; rank < std::ssize(pieces); ++rank) {
      const int64_t first = rank / data_ranks * width;
      for (int i = 0; i < arrays; ++i) {
        ArrayRegion region = {{{0, 8192}}, {{0, 8192}}};
        region[i % 2] = {{first, first + width}};
        pieces[rank].push_back({MakeArray(absl::StrCat(i), {8192, 8192}), region,
                                8192 * width / data_ranks, rank % data_ranks});
      }
    }
    return EncodeManifest(*Merge(pieces)).size();
  };
  EXPECT_LT(size(1, 512, 40), size(1, 2, 40) + 10);
  // A further array costs only the line that names its cut.
  EXPECT_LE(size(8, 64, 40) - size(8, 64, 20), size(1, 2, 40) - size(1, 2, 20) + 200);
}

}  // namespace
}  // namespace shardline
