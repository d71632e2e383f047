#ifndef SHARDLINE_AIO_DEVICE_IO_H_
#define SHARDLINE_AIO_DEVICE_IO_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "aio/cufile.h"
#include "aio/future.h"
#include "aio/io.h"
#include "aio/notices.h"
#include "aio/request.h"
#include "core/device/device.h"

namespace shardline {

// Io for a device's memory. It goes through a pool of at most 32 MiB of pinned memory, which is
// allocated when it is first needed, or through cuFile. Thread-safe.
//
// A request follows the work that the compute stream has at the call, and the earlier requests of
// this object. Once its event is reached, any stream may use the memory. Events are otherwise as
// Io's.
class DeviceIo {
 public:
  // All three must outlive it. Without `cufile`, GPUDirect Storage is not used.
  static absl::StatusOr<std::unique_ptr<DeviceIo>> Create(Io& io, Device& device,
                                                          CuFile* cufile = nullptr);
  // Waits for its requests. Like a stream's destructor, it waits for the device in any case.
  ~DeviceIo();

  // As Io's methods of these names, for device memory. They return at once and hold the file and
  // the memory until the request ends. Every error, a bad range included, comes through the event.
  EventPtr Read(std::shared_ptr<File> file, int64_t offset, Buffer to);
  EventPtr Write(std::shared_ptr<File> file, int64_t offset, Buffer from);
  EventPtr Sync(std::shared_ptr<File> file);

  // A sentence for each file system on which cuFile has given up since the last call.
  std::vector<std::string> TakeNotices() { return notices_.Take(); }

 private:
  struct Submission {
    Request request;
    EventPtr ready;
  };

  DeviceIo(Io& io, Device& device, CuFile* cufile, std::unique_ptr<Stream> stream);

  EventPtr Add(Operation::Kind kind, std::shared_ptr<File> file, int64_t offset, Buffer memory);
  bool ShouldWake() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return closed_ || !submissions_.empty();
  }
  void Run();

  Io& io_;
  Device& device_;
  CuFile* const cufile_;
  const std::unique_ptr<Stream> stream_;
  const std::shared_ptr<ProgressClock> progress_ = std::make_shared<ProgressClock>();
  Notices notices_;
  absl::Mutex mutex_;
  std::deque<Submission> submissions_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_DEVICE_IO_H_
