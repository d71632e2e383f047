#include "aio/fake_cufile.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <string>

#include "absl/strings/str_cat.h"
#include "aio/operation.h"
#include "aio/pinned_memory.h"
#include "core/testing/fake_cuda.h"
#include "core/testing/fake_gpu.h"

namespace shardline {
namespace {

using Result = CuFileApi::Result;

constexpr int kFirstError = 5000;
constexpr int kContextMismatch = 5015;
constexpr int kDirectNotSet = 5020;
constexpr int kAlreadyRegistered = 5023;
constexpr int kNotRegistered = 5024;
constexpr int64_t kMostBytes = 5 * kPageBytes;

int Enter(const char* function) {
  return CurrentFakeGpu() == nullptr ? kContextMismatch : CurrentFakeGpu()->Enter(function);
}

std::string RegistrationOf(const void* base) {
  return absl::StrCat("cuFile memory at ", absl::Hex(base));
}

bool IsRegistered(const void* base) { return CurrentFakeGpu()->open()[RegistrationOf(base)] > 0; }

// On a stream of its own, so that the GPU sees a race with any other.
void Copy(const Access& access, const void* from, void* to) {
  FakeGpu& gpu = *CurrentFakeGpu();
  CUstream stream = gpu.CreateStream();
  gpu.Submit(stream, {"cuFile", {access}, [=] { std::memcpy(to, from, access.bytes); }});
  gpu.Synchronize(stream);
  gpu.DestroyStream(stream);
}

ssize_t Move(bool reads, void* handle, const void* base, size_t size, off_t offset, off_t within) {
  if (const int error = Enter(reads ? "cuFileRead" : "cuFileWrite")) {
    errno = error;
    return error < kFirstError ? -1 : -error;
  }
  if (IsRegistered(base)) CurrentFakeGpu()->Enter("cuFile on registered memory");
  const int fd = *static_cast<int*>(handle);
  char* data = static_cast<char*>(const_cast<void*>(base)) + within;
  const int64_t bytes = std::min(static_cast<int64_t>(size), kMostBytes);
  const Buffer staging = AllocateLocked(kMostBytes, "the fake cuFile").value();
  if (!reads) {
    Copy({data, bytes, false}, data, staging.data());
    return pwrite(fd, staging.data(), bytes, offset);
  }
  if (offset >= lseek(fd, 0, SEEK_END)) return 0;
  const ssize_t result = pread(fd, staging.data(), bytes, offset);
  if (result > 0) Copy({data, result, true}, staging.data(), data);
  return result;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

Result cuFileDriverOpen() { return {Enter("cuFileDriverOpen")}; }

Result cuFileHandleRegister(void** handle, CuFileApi::Descriptor* descriptor) {
  if (const int error = Enter("cuFileHandleRegister")) return {error};
  const int flags = fcntl(descriptor->fd, F_GETFL);
  if (flags < 0 || (flags & O_DIRECT) == 0) return {kDirectNotSet};
  CurrentFakeGpu()->Track("cuFile handle", 1);
  *handle = new int(descriptor->fd);
  return {};
}

void cuFileHandleDeregister(void* handle) {
  CurrentFakeGpu()->Track("cuFile handle", -1);
  delete static_cast<int*>(handle);
}

Result cuFileBufRegister(const void* base, size_t /*bytes*/, int /*flags*/) {
  if (const int error = Enter("cuFileBufRegister")) return {error};
  if (IsRegistered(base)) return {kAlreadyRegistered};
  CurrentFakeGpu()->Track(RegistrationOf(base), 1);
  return {};
}

Result cuFileBufDeregister(const void* base) {
  if (const int error = Enter("cuFileBufDeregister")) return {error};
  if (!IsRegistered(base)) return {kNotRegistered};
  CurrentFakeGpu()->Track(RegistrationOf(base), -1);
  return {};
}

ssize_t cuFileRead(void* handle, void* base, size_t bytes, off_t offset, off_t within) {
  return Move(true, handle, base, bytes, offset, within);
}

ssize_t cuFileWrite(void* handle, const void* base, size_t bytes, off_t offset, off_t within) {
  return Move(false, handle, base, bytes, offset, within);
}

}  // extern "C"
#pragma GCC visibility pop

CuFileApi FakeCuFileApi() {
  return {cuFileDriverOpen,  cuFileHandleRegister, cuFileHandleDeregister,
          cuFileBufRegister, cuFileBufDeregister,  cuFileRead,
          cuFileWrite};
}

}  // namespace shardline
