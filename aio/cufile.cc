#include "aio/cufile.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <string_view>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "aio/disk_error.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

// The errors that a user can do something about.
std::string_view MeaningOf(int error) {
  switch (error) {
    case 5001:
      return " (the kernel module nvidia-fs is not loaded)";
    case 5007:
    case 5009:
      return " (this machine or GPU is not supported)";
    case 5008:
    case 5018:
      return " (this file system or kind of file is not supported)";
    case 5014:
    case 5017:
      return " (the memory reaches beyond its allocation, or beyond what is registered of it)";
    case 5016:
    case 5036:
      return " (no more of the GPU's memory can be pinned)";
    case 5034:
      return " (cufile.json turns it off for this file)";
    default:
      return "";
  }
}

absl::Status Check(CuFileApi::Result result, std::string_view action,
                   absl::StatusCode code = absl::StatusCode::kInternal) {
  if (result.error == 0) return absl::OkStatus();
  return {code, absl::StrCat("cannot ", action, ": cuFile's error ", result.error,
                             MeaningOf(result.error))};
}

bool HasDirectPath(const CuFileApi::Properties& properties) {
  const bool has_module = properties.major_version != 0 || properties.minor_version != 0;
  return (properties.storage & (has_module ? ~0U : CuFileApi::kStorageWithoutModule)) != 0 ||
         (properties.features & CuFileApi::kPeerToPeerFeature) != 0;
}

}  // namespace

CuFile::CuFile(const CuFileApi& api, std::shared_ptr<CudaContext> context)
    : api_(api), context_(std::move(context)) {}

absl::StatusOr<std::unique_ptr<CuFile>> CuFile::Open(const CuFileApi& api,
                                                     std::shared_ptr<CudaContext> context) {
  SHARDLINE_RETURN_IF_ERROR(context->Within([&] {
    const CuFileApi::Result result = api.cuFileDriverOpen();
    if (result.error != CuFileApi::kDriverAlreadyOpen) {
      SHARDLINE_RETURN_IF_ERROR(Check(result, "open cuFile's driver"));
    }
    CuFileApi::Properties properties = {};
    SHARDLINE_RETURN_IF_ERROR(
        Check(api.cuFileDriverGetProperties(&properties), "ask for cuFile's properties"));
    if (HasDirectPath(properties)) return absl::OkStatus();
    return absl::UnavailableError(
        "cuFile has only its compatibility mode, since no storage here has a driver for it");
  }));
  return absl::WrapUnique(new CuFile(api, std::move(context)));
}

CuFile::~CuFile() {
  for (const Buffer& memory : std::vector(registered_)) Unregister(memory.data()).IgnoreError();
}

absl::Status CuFile::Register(const Buffer& memory) {
  const absl::MutexLock lock(&mutex_);
  const auto holds = [&](const Buffer& known) {
    return Contains(known, memory.data(), memory.size());
  };
  if (memory.size() == 0 || std::ranges::any_of(registered_, holds)) return absl::OkStatus();
  CuFileApi::Result result = {};
  SHARDLINE_RETURN_IF_ERROR(context_->Within([&] {
    result = api_.cuFileBufRegister(memory.data(), memory.size(), 0);
    if (result.error == CuFileApi::kMemoryAlreadyRegistered) return absl::OkStatus();
    return Check(result, absl::StrCat("register ", memory.size(), " bytes of the GPU"));
  }));
  if (result.error == 0) registered_.push_back(memory);
  return absl::OkStatus();
}

absl::StatusOr<bool> CuFile::Unregister(const void* data) {
  const absl::MutexLock lock(&mutex_);
  const auto found = std::ranges::find(registered_, data, &Buffer::data);
  if (found == registered_.end()) return false;
  SHARDLINE_RETURN_IF_ERROR(context_->Within(
      [&] { return Check(api_.cuFileBufDeregister(data), "unregister memory of the GPU"); }));
  registered_.erase(found);
  return true;
}

char* CuFile::BaseOf(const Buffer& memory) const {
  const absl::MutexLock lock(&mutex_);
  for (const Buffer& known : registered_) {
    if (Contains(known, memory.data(), memory.size())) return known.data();
  }
  return memory.data();
}

// cuFile refuses a descriptor that is registered already, as for another GPU. So each handle has a
// descriptor of its own.
absl::StatusOr<CuFile::Handle> CuFile::Take(const File& file) {
  const std::string action = absl::StrCat("use GPUDirect Storage for ", file.name());
  CuFileApi::Descriptor descriptor = {.fd = fcntl(file.fd(true), F_DUPFD_CLOEXEC, 0)};
  if (descriptor.fd < 0) return DiskError(action, errno);
  void* handle = nullptr;
  absl::Status status = context_->Within(
      [&] { return Check(api_.cuFileHandleRegister(&handle, &descriptor), action); });
  if (!status.ok()) {
    close(descriptor.fd);
    return status;
  }
  return Handle(handle, [this, fd = descriptor.fd](void* taken) {
    const auto deregister = [&] {
      api_.cuFileHandleDeregister(taken);
      return absl::OkStatus();
    };
    context_->Within(deregister).IgnoreError();
    close(fd);
  });
}

absl::Status CuFile::Move(Operation::Kind kind, const Handle& handle, const File& file,
                          int64_t offset, const Buffer& memory) {
  return context_->Within([&] {
    const bool reads = kind == Operation::Kind::kRead;
    char* base = BaseOf(memory);
    for (int64_t moved = 0; moved < memory.size();) {
      const int64_t left = memory.size() - moved;
      const int64_t at = offset + moved;
      const int64_t within = memory.data() - base + moved;
      const std::string action = file.Describe(kind, at, left);
      const int64_t result = reads ? api_.cuFileRead(handle.get(), base, left, at, within)
                                   : api_.cuFileWrite(handle.get(), base, left, at, within);
      if (result == -1) return DiskError(action, errno);
      if (result < 0) {
        return Check({static_cast<int>(-result)}, action, absl::StatusCode::kUnimplemented);
      }
      if (result == 0) return reads ? EndOfFileError(action, at) : DiskError(action, EIO);
      moved += result;
    }
    return absl::OkStatus();
  });
}

}  // namespace shardline
