#ifndef SHARDLINE_COMM_COLLECTIVE_EXCHANGE_H_
#define SHARDLINE_COMM_COLLECTIVE_EXCHANGE_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/collective/channel.h"
#include "core/base/status_macros.h"

namespace shardline {

// Collective. Returns every rank's `own`, which must have one length, joined in rank order.
// `purpose` is as in Collective.
template <typename T>
absl::StatusOr<std::vector<T>> Exchange(Channel& control, const std::string& label,
                                        std::span<const T> own, const std::string& purpose = "") {
  std::vector<T> all(own.size() * control.size());
  SHARDLINE_RETURN_IF_ERROR(control.Run({.kind = Collective::Kind::kAllGather,
                                         .label = label,
                                         .send = own.data(),
                                         .receive = all.data(),
                                         .bytes = static_cast<int64_t>(own.size_bytes()),
                                         .purpose = purpose}));
  return all;
}

// Collective. Returns the first rank whose `value` is not rank 0's, or 0 if all agree.
inline absl::StatusOr<int> FirstDifferingRank(Channel& control, const std::string& label,
                                              uint64_t value) {
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<uint64_t> values,
                             Exchange<uint64_t>(control, label, {&value, 1}));
  for (int rank = 1; rank < control.size(); ++rank) {
    if (values[rank] != values[0]) return rank;
  }
  return 0;
}

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_EXCHANGE_H_
