#ifndef SHARDLINE_CORE_BASE_TEST_MATCHERS_H_
#define SHARDLINE_CORE_BASE_TEST_MATCHERS_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gmock/gmock.h"

namespace shardline {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Matches an error whose message holds `text`.
MATCHER_P(FailsWith, text, "") {
  const absl::Status status = StatusOf(arg);
  *result_listener << "which is " << status;
  return !status.ok() && status.message().find(text) != std::string::npos;
}

}  // namespace shardline

#define ASSERT_OK(result) ASSERT_EQ(::shardline::StatusOf(result), absl::OkStatus())
#define EXPECT_OK(result) EXPECT_EQ(::shardline::StatusOf(result), absl::OkStatus())

#endif  // SHARDLINE_CORE_BASE_TEST_MATCHERS_H_
