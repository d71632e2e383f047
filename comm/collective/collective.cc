#include "comm/collective/collective.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace shardline {
namespace {

// In the order of the enumeration.
constexpr auto kKindNames = std::to_array<std::string_view>(
    {"barrier", "broadcast from rank ", "all-gather", "all-to-all", "reduce-scatter", "all-reduce",
     "reduce to rank ", "gather to rank ", "scatter from rank "});

void AppendIfUneven(std::string& text, std::string_view verb, const std::vector<Piece>& pieces,
                    const Collective& call) {
  const auto even = [&](Piece piece) { return std::ssize(piece) == call.bytes; };
  if (std::ranges::all_of(pieces, even)) return;
  const auto count = [&](std::string* out, Piece piece) {
    absl::StrAppend(out, std::ssize(piece) / InfoOf(call.scalar).bytes);
  };
  absl::StrAppend(&text, ", ", verb, " [", absl::StrJoin(pieces, ", ", count), "]");
}

}  // namespace

bool Collective::reduces() const {
  return kind == Kind::kReduceScatter || kind == Kind::kAllReduce || kind == Kind::kReduce;
}

bool Collective::has_root() const { return kind == Kind::kBroadcast || kind >= Kind::kReduce; }

int64_t Collective::send_bytes(int ranks) const {
  if (kind == Kind::kAllGather || kind == Kind::kGather) return bytes;
  const bool each =
      kind == Kind::kAllToAll || kind == Kind::kReduceScatter || kind == Kind::kScatter;
  return each ? bytes * ranks : 0;
}

int64_t Collective::receive_bytes(int ranks) const {
  const bool each = kind == Kind::kAllToAll || kind == Kind::kAllGather || kind == Kind::kGather;
  return each ? bytes * ranks : bytes;
}

std::string DescribeElements(int64_t bytes, Scalar scalar) {
  return absl::StrCat(bytes / InfoOf(scalar).bytes, " ", InfoOf(scalar).name);
}

std::string Describe(const Collective& call, int job_root) {
  const bool labelled = !call.label.empty();
  const bool untyped = labelled && call.scalar == Scalar::kUntyped;
  std::string text;
  text.reserve(call.label.size() + 64);
  absl::StrAppend(&text, call.purpose.empty() ? call.label : call.purpose, labelled ? " (" : "",
                  kKindNames[static_cast<int>(call.kind)]);
  if (call.has_root()) absl::StrAppend(&text, job_root);
  if (call.reduces() && (!untyped || call.op != ReduceOp::kSum)) {
    absl::StrAppend(&text, " (", NameOf(call.op), ")");
  }
  if (call.kind != Collective::Kind::kBarrier) {
    int64_t bytes = call.bytes;
    for (const Collective::Array& array : call.further) bytes += array.bytes;
    absl::StrAppend(&text, untyped ? ", " : " of ", DescribeElements(bytes, call.scalar));
  }
  AppendIfUneven(text, "sending", call.sends, call);
  AppendIfUneven(text, "receiving", call.receives, call);
  absl::StrAppend(&text, call.on_gpu ? " on the GPU" : "", labelled ? ")" : "");
  return text;
}

}  // namespace shardline
