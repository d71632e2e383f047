#ifndef SHARDLINE_ZERO_LAYOUT_TEST_OPTIONS_H_
#define SHARDLINE_ZERO_LAYOUT_TEST_OPTIONS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "zero/layout/options.pb.h"
#include "zero/layout/param_id.h"

namespace shardline {

// Options for trainable fp32 parameters named p0, p1 and so on, none of them persistent.
inline EngineOptions TestOptions(int stage, const std::vector<int64_t>& sizes) {
  EngineOptions options;
  options.set_stage(stage);
  options.set_reduce_bucket_size(384);
  options.set_poison_released(true);
  for (const int64_t size : sizes) {
    ParamSpec& param = *options.add_params();
    param.set_name(absl::StrCat("p", options.params_size() - 1));
    param.set_numel(size);
    param.set_trainable(true);
  }
  return options;
}

inline std::string SwapDirectory() { return testing::TempDir() + "swap"; }

// With the smallest chunks.
inline void Offload(EngineOptions& options, Tier state, Tier weights) {
  options.mutable_offload_state()->set_tier(state);
  options.mutable_offload_state()->set_directory(SwapDirectory());
  *options.mutable_offload_weights() = options.offload_state();
  options.mutable_offload_weights()->set_tier(weights);
  options.set_chunk_bytes(1 << 16);
}

constexpr ParamId P(int index) { return static_cast<ParamId>(index); }

}  // namespace shardline

#endif  // SHARDLINE_ZERO_LAYOUT_TEST_OPTIONS_H_
