#ifndef SHARDLINE_AIO_CUFILE_API_H_
#define SHARDLINE_AIO_CUFILE_API_H_

#include <sys/types.h>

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
  static constexpr int kDriverAlreadyOpen = 5026;

  Result (*cuFileDriverOpen)() = nullptr;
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
