#include "comm/collective.h"

#include "absl/strings/str_cat.h"

namespace shardline {
namespace {

std::string KindName(const Collective& collective) {
  switch (collective.kind) {
    case Collective::Kind::kBarrier:
      return "barrier";
    case Collective::Kind::kBroadcast:
      return absl::StrCat("broadcast from rank ", collective.root);
    case Collective::Kind::kAllGather:
      return "all-gather";
    case Collective::Kind::kAllToAll:
      return "all-to-all";
    case Collective::Kind::kReduceScatter:
      return "reduce-scatter";
    case Collective::Kind::kAllReduce:
      return "all-reduce";
  }
  return "unknown";
}

}  // namespace

int64_t Collective::send_bytes(int ranks) const {
  if (kind == Kind::kAllToAll || kind == Kind::kReduceScatter) return bytes * ranks;
  return kind == Kind::kAllGather ? bytes : 0;
}

int64_t Collective::receive_bytes(int ranks) const {
  return kind == Kind::kAllToAll || kind == Kind::kAllGather ? bytes * ranks : bytes;
}

std::string Describe(const Collective& collective) {
  return absl::StrCat(collective.label, " (", collective.average ? "averaging " : "",
                      KindName(collective), ", ", collective.bytes, " bytes)");
}

}  // namespace shardline
