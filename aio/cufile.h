#ifndef SHARDLINE_AIO_CUFILE_H_
#define SHARDLINE_AIO_CUFILE_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "aio/cufile_api.h"
#include "aio/file.h"
#include "aio/operation.h"
#include "core/cuda/cuda_context.h"
#include "core/device/buffer.h"

namespace shardline {

// GPUDirect Storage for one GPU. Thread-safe.
class CuFile {
 public:
  // cuFile's driver stays open for the life of the process, which may have other users of it.
  static absl::StatusOr<std::unique_ptr<CuFile>> Open(const CuFileApi& api,
                                                      std::shared_ptr<CudaContext> context);
  // Unregisters all memory. No transfer may be in flight.
  ~CuFile();

  // Lets the disk reach `memory` without cuFile's own staging, and holds it until Unregister.
  absl::Status Register(const Buffer& memory);
  // Returns whether memory that begins at `data` was registered. No transfer may be using it.
  absl::StatusOr<bool> Unregister(const void* data);

  // Reads or writes whole pages of a file, and blocks meanwhile. If cuFile does not take the file,
  // nothing has moved and the code is kUnimplemented.
  absl::Status Move(Operation::Kind kind, const File& file, int64_t offset, const Buffer& memory);

 private:
  CuFile(const CuFileApi& api, std::shared_ptr<CudaContext> context);

  // The start of the registered memory that holds `memory`, or else its own.
  char* BaseOf(const Buffer& memory) const;

  const CuFileApi api_;
  const std::shared_ptr<CudaContext> context_;
  mutable absl::Mutex mutex_;
  std::vector<Buffer> registered_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_CUFILE_H_
