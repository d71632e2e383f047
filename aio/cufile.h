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
  // A file that cuFile has taken, until the last copy is gone. It must not outlive the CuFile.
  using Handle = std::shared_ptr<void>;

  // cuFile's driver stays open for the life of the process, which may have other users of it.
  // Fails with kUnavailable if no storage has a direct path to the GPU. By default cuFile would
  // then stage every transfer in host memory itself, without a word.
  static absl::StatusOr<std::unique_ptr<CuFile>> Open(const CuFileApi& api,
                                                      std::shared_ptr<CudaContext> context);
  // Unregisters all memory. No transfer may be in flight.
  ~CuFile();

  // Lets the disk reach `memory` without cuFile's own staging, and holds it until Unregister.
  // What another part of the process has registered stays that part's.
  absl::Status Register(const Buffer& memory);
  // Returns whether memory that begins at `data` was registered. No transfer may be using it.
  absl::StatusOr<bool> Unregister(const void* data);

  // Checks that cuFile can use the file, which is slow enough to do only once for a request.
  absl::StatusOr<Handle> Take(const File& file);
  // Reads or writes whole pages of that file, and blocks meanwhile. The code is kUnimplemented if
  // the error is cuFile's own and not the disk's. Then another way may still move the bytes.
  absl::Status Move(Operation::Kind kind, const Handle& handle, const File& file, int64_t offset,
                    const Buffer& memory);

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
