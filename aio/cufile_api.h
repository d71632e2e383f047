#ifndef SHARDLINE_AIO_CUFILE_API_H_
#define SHARDLINE_AIO_CUFILE_API_H_

#include <sys/types.h>

#include <array>
#include <cstddef>
#include <string>

#include "absl/status/statusor.h"

namespace shardline {

// The part of NVIDIA's cuFile that Shardline calls, laid out as in cufile.h 1.13. Tests inject
// their own.
struct CuFileApi {
  // CUfileError_t.
  struct Result {
    int error;
    int cuda_error;
  };
  // CUfileDescr_t, for a Linux descriptor.
  struct Descriptor {
    int type = 1;
    alignas(void*) int fd = -1;
    const void* operations = nullptr;
  };
  // CUfileDrvProps_t.
  struct Properties {
    // Of the kernel module nvidia-fs. Both are 0 without it.
    unsigned major_version;
    unsigned minor_version;
    size_t poll_threshold;
    size_t max_direct_io_size;
    unsigned storage;  // A bit for each kind of storage that has a direct path.
    unsigned controls;
    unsigned features;
    std::array<unsigned, 5> limits;
  };
  // The storage that needs no nvidia-fs: WekaFS and GPFS by RDMA, and NVMe by the kernel's own
  // peer-to-peer DMA. Later releases have a feature for the last instead.
  static constexpr unsigned kStorageWithoutModule = (1U << 1) | (1U << 3) | (1U << 11);
  static constexpr unsigned kPeerToPeerFeature = 1U << 4;

  static constexpr int kMemoryAlreadyRegistered = 5023;
  static constexpr int kDriverAlreadyOpen = 5026;

  Result (*cuFileDriverOpen)() = nullptr;
  Result (*cuFileDriverGetProperties)(Properties* properties) = nullptr;
  Result (*cuFileHandleRegister)(void** handle, Descriptor* descriptor) = nullptr;
  void (*cuFileHandleDeregister)(void* handle) = nullptr;
  Result (*cuFileBufRegister)(const void* base, size_t bytes, int flags) = nullptr;
  Result (*cuFileBufDeregister)(const void* base) = nullptr;
  // These return a count, -1 with errno set, or minus one of cuFile's errors.
  ssize_t (*cuFileRead)(void* handle, void* base, size_t bytes, off_t file_offset,
                        off_t base_offset) = nullptr;
  ssize_t (*cuFileWrite)(void* handle, const void* base, size_t bytes, off_t file_offset,
                         off_t base_offset) = nullptr;
};

// Loads cuFile and binds its functions, without opening its driver. Fails if any is missing.
absl::StatusOr<CuFileApi> LoadCuFileApi(const std::string& library = "libcufile.so.0");

}  // namespace shardline

#endif  // SHARDLINE_AIO_CUFILE_API_H_
