#ifndef SHARDLINE_TORCH_EXT_PYTHON_ERRORS_H_
#define SHARDLINE_TORCH_EXT_PYTHON_ERRORS_H_

#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace shardline {

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Errors become ValueError for bad arguments, torch's OutOfMemoryError, or RuntimeError.
inline void Unwrap(const absl::Status& status) {
  if (status.ok()) return;
  if (absl::IsResourceExhausted(status)) throw OutOfMemory(std::string(status.message()));
  if (absl::IsInvalidArgument(status)) throw std::invalid_argument(std::string(status.message()));
  throw std::runtime_error(std::string(status.message()));
}

// Returns the value, or throws as above.
template <typename T>
T Unwrap(absl::StatusOr<T> result) {
  Unwrap(result.status());
  return *std::move(result);
}

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_PYTHON_ERRORS_H_
