#ifndef SHARDLINE_SDK_BORDER_H_
#define SHARDLINE_SDK_BORDER_H_

#include <exception>
#include <memory>
#include <new>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "core/device/buffer.h"
#include "shardline/core.h"

// Turns the runtime's types into the SDK's, and back.

namespace shardline::sdk {

inline Status Out(const absl::Status& status) {
  const auto with = [&](Status::Code code) { return Status(code, std::string(status.message())); };
  switch (status.code()) {
    case absl::StatusCode::kOk:
      return {};
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kFailedPrecondition:
      return with(Status::Code::kInvalidArgument);
    case absl::StatusCode::kNotFound:
      return with(Status::Code::kNotFound);
    case absl::StatusCode::kResourceExhausted:
      return with(Status::Code::kOutOfMemory);
    case absl::StatusCode::kDeadlineExceeded:
      return with(Status::Code::kDeadlineExceeded);
    case absl::StatusCode::kUnavailable:
    case absl::StatusCode::kAborted:
    case absl::StatusCode::kCancelled:
      return with(Status::Code::kUnavailable);
    case absl::StatusCode::kDataLoss:
      return with(Status::Code::kDataLoss);
    default:
      return with(Status::Code::kFailed);
  }
}

template <typename T>
Result<T> Out(absl::StatusOr<T> result) {
  if (!result.ok()) return Out(result.status());
  return *std::move(result);
}

// For what the caller's own code has returned. It is never mistaken for a fault of an argument.
inline absl::Status In(const Status& status) {
  if (status.ok()) return absl::OkStatus();
  const bool full = status.code() == Status::Code::kOutOfMemory;
  return {full ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kUnknown,
          status.message()};
}

template <typename T>
absl::StatusOr<T> In(Result<T> result) {
  if (!result.ok()) return In(result.status());
  return *std::move(result);
}

inline absl::StatusOr<shardline::Buffer> In(Buffer buffer) {
  if (buffer.bytes < 0 || (buffer.data == nullptr && buffer.bytes > 0)) {
    return absl::InvalidArgumentError("a buffer has no address, or a negative size");
  }
  if (buffer.owner == nullptr) buffer.owner = std::make_shared<char>();
  return shardline::Buffer(buffer.data, buffer.bytes, std::move(buffer.owner));
}

// Returns what `body` does, which is an absl::Status or StatusOr, or its exception as an error.
template <typename Body>
auto Caught(const Body& body) -> decltype(body()) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the host is out of memory");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  } catch (...) {
    return absl::InternalError("the caller's code has thrown an exception");
  }
}

// The body of every public function.
template <typename Body>
auto Guarded(const Body& body) {
  return Out(Caught(body));
}

}  // namespace shardline::sdk

#endif  // SHARDLINE_SDK_BORDER_H_
