// What all parts of the SDK share. It needs no library.

#ifndef SHARDLINE_SDK_SHARDLINE_CORE_H_
#define SHARDLINE_SDK_SHARDLINE_CORE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#define SHARDLINE_API __attribute__((visibility("default")))

namespace shardline::sdk {

// The outcome of a call. No function of the SDK throws.
class [[nodiscard]] Status {
 public:
  enum class Code : uint8_t {
    kOk,
    kInvalidArgument,
    kNotFound,
    kOutOfMemory,
    kDeadlineExceeded,
    // A rank has died, left or called something else, or cannot be reached.
    kUnavailable,
    // A file is damaged.
    kDataLoss,
    kFailed,
  };

  Status() = default;
  Status(Code code, std::string message) : code_(code), message_(std::move(message)) {}

  bool ok() const { return code_ == Code::kOk; }
  Code code() const { return code_; }
  const std::string& message() const { return message_; }

 private:
  Code code_ = Code::kOk;
  std::string message_;
};

// A value, or the reason why there is none. Only one that is ok may be dereferenced.
template <typename T>
class [[nodiscard]] Result {
 public:
  // NOLINTBEGIN(google-explicit-constructor,bugprone-unchecked-optional-access)
  Result(T value) : value_(std::move(value)) {}
  Result(Status failure)
      : status_(failure.ok() ? Status(Status::Code::kFailed, "no value") : std::move(failure)) {}

  bool ok() const { return status_.ok(); }
  const Status& status() const { return status_; }
  T& operator*() & { return *value_; }
  const T& operator*() const& { return *value_; }
  T operator*() && { return *std::move(value_); }
  T* operator->() { return &*value_; }
  const T* operator->() const { return &*value_; }
  // NOLINTEND(google-explicit-constructor,bugprone-unchecked-optional-access)

 private:
  Status status_;
  std::optional<T> value_;
};

// Memory that a call may go on using after it has returned. It keeps a copy of `owner` until then,
// and may drop that on any thread. Without an owner, the caller keeps the memory alive.
struct Buffer {
  void* data = nullptr;
  int64_t bytes = 0;
  std::shared_ptr<void> owner;
};

// An NVIDIA GPU. The driver and NCCL are opened at run time, and only if they are needed.
struct Gpu {
  int ordinal = 0;
  // The cudaStream_t of the caller's own work. Null is the default stream.
  void* stream = nullptr;
  // If set, it replaces the driver's allocator. Memory must be aligned to 64 bytes, and once its
  // owner is gone it may be reused at once for work on the caller's stream. Must be thread-safe.
  std::function<Result<Buffer>(int64_t bytes)> allocate;
  std::string driver = "libcuda.so.1";
  std::string nccl = "libnccl.so.2";
};

}  // namespace shardline::sdk

#endif  // SHARDLINE_SDK_SHARDLINE_CORE_H_
