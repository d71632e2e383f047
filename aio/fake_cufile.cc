#include "aio/fake_cufile.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <memory>
#include <set>

#include "absl/base/no_destructor.h"
#include "absl/synchronization/mutex.h"
#include "aio/operation.h"
#include "aio/pinned_memory.h"
#include "core/testing/fake_cuda.h"
#include "core/testing/fake_gpu.h"

namespace shardline {
namespace {

using Result = CuFileApi::Result;

constexpr int kFirstError = 5000;
constexpr int kPointerRangeError = 5014;
constexpr int kContextMismatch = 5015;
constexpr int kInvalidMappingRange = 5017;
constexpr int kInvalidFileType = 5018;
constexpr int kInvalidOpenFlag = 5019;
constexpr int kDirectNotSet = 5020;
constexpr int kInvalidValue = 5022;
constexpr int kNotRegistered = 5024;
constexpr int kHandleAlreadyRegistered = 5028;
constexpr unsigned kNvme = 1U << 4;
constexpr int64_t kMostBytes = 3 * kPageBytes;

// Its copies are on a stream of their own, so that the GPU sees a race with any other.
struct FileHandle {
  int fd;
  CUstream stream;
};

// cuFile's registrations belong to the process, and not to a GPU or a caller.
struct Registry {
  absl::Mutex mutex;
  std::set<int> descriptors ABSL_GUARDED_BY(mutex);
  std::map<const void*, size_t> buffers ABSL_GUARDED_BY(mutex);
};

Registry& TheRegistry() {
  static absl::NoDestructor<Registry> registry;
  return *registry;
}

int Enter(const char* function) {
  return CurrentFakeGpu() == nullptr ? kContextMismatch : CurrentFakeGpu()->Enter(function);
}

// Memory is known as registered only by its first address. Returns 0 for any other.
size_t RegisteredBytes(const void* base) {
  Registry& registry = TheRegistry();
  const absl::MutexLock lock(&registry.mutex);
  const auto found = registry.buffers.find(base);
  return found == registry.buffers.end() ? 0 : found->second;
}

void Copy(CUstream stream, const Access& access, const void* from, void* to) {
  FakeGpu& gpu = *CurrentFakeGpu();
  gpu.Submit(stream, {"cuFile", {access}, [=] { std::memcpy(to, from, access.bytes); }});
  gpu.Synchronize(stream);
}

ssize_t Move(bool reads, void* handle, const void* base, size_t size, off_t offset, off_t within) {
  if (const int error = Enter(reads ? "cuFileRead" : "cuFileWrite")) {
    errno = error;
    return error < kFirstError ? -1 : -error;
  }
  if (const size_t registered = RegisteredBytes(base); registered > 0) {
    if (within + size > registered) return -kInvalidMappingRange;
    CurrentFakeGpu()->Enter("cuFile on registered memory");
  }
  char* data = static_cast<char*>(const_cast<void*>(base)) + within;
  if (!CurrentFakeGpu()->Knows({data, static_cast<int64_t>(size), reads})) {
    return -kPointerRangeError;
  }
  const auto [fd, stream] = *static_cast<FileHandle*>(handle);
  const int64_t bytes = std::min(static_cast<int64_t>(size), kMostBytes);
  const Buffer staging = AllocateLocked(kMostBytes, "the fake cuFile").value();
  if (!reads) {
    Copy(stream, {data, bytes, false}, data, staging.data());
    return pwrite(fd, staging.data(), bytes, offset);
  }
  if (offset >= lseek(fd, 0, SEEK_END)) return 0;
  const ssize_t result = pread(fd, staging.data(), bytes, offset);
  if (result > 0) Copy(stream, {data, result, true}, staging.data(), data);
  return result;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

Result cuFileDriverOpen() { return {Enter("cuFileDriverOpen")}; }

Result cuFileDriverGetProperties(CuFileApi::Properties* properties) {
  if (const int error = Enter("cuFileDriverGetProperties")) return {error};
  *properties = {.major_version = 2, .minor_version = 26, .storage = kNvme};
  return {};
}

Result cuFileHandleRegister(void** handle, CuFileApi::Descriptor* descriptor) {
  if (const int error = Enter("cuFileHandleRegister")) return {error};
  const int fd = descriptor->fd;
  struct stat status = {};
  if (descriptor->type != 1 || fstat(fd, &status) != 0) return {kInvalidValue};
  if (!S_ISREG(status.st_mode)) return {kInvalidFileType};
  const int flags = fcntl(fd, F_GETFL);
  if ((flags & (O_APPEND | O_NONBLOCK | O_NOATIME | O_NOFOLLOW)) != 0) return {kInvalidOpenFlag};
  if ((flags & O_DIRECT) == 0) return {kDirectNotSet};
  Registry& registry = TheRegistry();
  const absl::MutexLock lock(&registry.mutex);
  if (!registry.descriptors.insert(fd).second) return {kHandleAlreadyRegistered};
  *handle = new FileHandle{fd, CurrentFakeGpu()->CreateStream()};
  return {};
}

void cuFileHandleDeregister(void* handle) {
  const std::unique_ptr<FileHandle> file(static_cast<FileHandle*>(handle));
  FakeGpu& gpu = *CurrentFakeGpu();
  if (fcntl(file->fd, F_GETFD) < 0) gpu.Violation("a file is closed while cuFile has it");
  gpu.Synchronize(file->stream);  // The caller knows that the transfers of all threads have ended.
  gpu.DestroyStream(file->stream);
  Registry& registry = TheRegistry();
  const absl::MutexLock lock(&registry.mutex);
  registry.descriptors.erase(file->fd);
}

Result cuFileBufRegister(const void* base, size_t bytes, int /*flags*/) {
  if (const int error = Enter("cuFileBufRegister")) return {error};
  if (bytes == 0) return {kInvalidValue};
  if (!CurrentFakeGpu()->Knows({base, static_cast<int64_t>(bytes), false})) {
    return {kPointerRangeError};
  }
  Registry& registry = TheRegistry();
  const absl::MutexLock lock(&registry.mutex);
  if (!registry.buffers.emplace(base, bytes).second) return {CuFileApi::kMemoryAlreadyRegistered};
  CurrentFakeGpu()->Track("cuFile memory", 1);
  return {};
}

Result cuFileBufDeregister(const void* base) {
  if (const int error = Enter("cuFileBufDeregister")) return {error};
  Registry& registry = TheRegistry();
  const absl::MutexLock lock(&registry.mutex);
  if (registry.buffers.erase(base) == 0) return {kNotRegistered};
  CurrentFakeGpu()->Track("cuFile memory", -1);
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
  return {
      cuFileDriverOpen,  cuFileDriverGetProperties, cuFileHandleRegister, cuFileHandleDeregister,
      cuFileBufRegister, cuFileBufDeregister,       cuFileRead,           cuFileWrite};
}

}  // namespace shardline
