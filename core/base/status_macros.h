#ifndef SHARDLINE_CORE_BASE_STATUS_MACROS_H_
#define SHARDLINE_CORE_BASE_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

// Evaluates an absl::Status, and returns it unless it is OK.
#define SHARDLINE_RETURN_IF_ERROR(expression)                 \
  do {                                                        \
    if (absl::Status status_ = (expression); !status_.ok()) { \
      return status_;                                         \
    }                                                         \
  } while (false)

// Evaluates an absl::StatusOr, and either returns its error or assigns its value.
#define SHARDLINE_ASSIGN_OR_RETURN(target, expression) \
  SHARDLINE_ASSIGN_OR_RETURN_AS(SHARDLINE_JOIN(result_, __LINE__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declarations.
#define SHARDLINE_ASSIGN_OR_RETURN_AS(result, target, expression) \
  auto result = (expression);                                     \
  if (!result.ok()) return std::move(result).status();            \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define SHARDLINE_JOIN(a, b) SHARDLINE_JOIN_EXPANDED(a, b)
#define SHARDLINE_JOIN_EXPANDED(a, b) a##b

#endif  // SHARDLINE_CORE_BASE_STATUS_MACROS_H_
