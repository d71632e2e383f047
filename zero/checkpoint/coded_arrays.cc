#include "zero/checkpoint/coded_arrays.h"

#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/math.h"
#include "zero/checkpoint/checkpoint_format.h"

namespace shardline {
namespace {

constexpr std::string_view kCodesType = "U8";

constexpr auto kEncodings = std::to_array<std::pair<DType, std::string_view>>(
    {{DType::kSignedLog8, "signed_log8"}, {DType::kLog8, "log8"}});

}  // namespace

void SetStoredType(Manifest::Array& array, DType dtype) {
  array.set_dtype(IsCoded(dtype) ? kCodesType : StoredName(dtype));
  for (const auto& [coded, name] : kEncodings) {
    if (coded != dtype) continue;
    Manifest::Encoding& encoding = *array.mutable_encoding();
    encoding.set_name(name);
    encoding.set_block_elements(kBlockElements);
    encoding.add_companions(absl::StrCat(kScalesPrefix, array.key()));
  }
}

std::optional<DType> CodedTypeOf(const Manifest::Array& array) {
  const Manifest::Encoding& encoding = array.encoding();
  if (array.dtype() != kCodesType || encoding.block_elements() != kBlockElements ||
      encoding.companions_size() != 1) {
    return std::nullopt;
  }
  for (const auto& [coded, name] : kEncodings) {
    if (name == encoding.name()) return coded;
  }
  return std::nullopt;
}

std::string_view ValueTypeOf(const Manifest::Array& array) {
  if (CodedTypeOf(array).has_value()) return StoredName(DType::kFloat32);
  return array.dtype();
}

ScalesArray MakeScales(const Manifest::Array& array, std::span<const StoredRegion> regions) {
  ScalesArray scales;
  int64_t blocks = 0;
  for (const StoredRegion& region : regions) {
    const int64_t first = blocks;
    blocks += CeilDiv(ElementsOf(region.indices), kBlockElements);
    StoredRegion& own = scales.regions.emplace_back();
    own.indices.emplace_back().emplace_back(first, blocks);
    own.piece_elements = CeilDiv(region.piece_elements, kBlockElements);
    own.files = region.files;
  }
  scales.array.set_key(array.encoding().companions(0));
  scales.array.set_dtype(StoredName(DType::kFloat32));
  scales.array.add_shape(blocks);
  return scales;
}

}  // namespace shardline
