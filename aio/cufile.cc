#include "aio/cufile.h"

#include <algorithm>
#include <cerrno>
#include <string>
#include <string_view>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "aio/disk_error.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

absl::Status Check(CuFileApi::Result result, std::string_view action,
                   absl::StatusCode code = absl::StatusCode::kInternal) {
  if (result.error == 0) return absl::OkStatus();
  return {code, absl::StrCat("cannot ", action, ": cuFile's error ", result.error)};
}

}  // namespace

CuFile::CuFile(const CuFileApi& api, std::shared_ptr<CudaContext> context)
    : api_(api), context_(std::move(context)) {}

absl::StatusOr<std::unique_ptr<CuFile>> CuFile::Open(const CuFileApi& api,
                                                     std::shared_ptr<CudaContext> context) {
  SHARDLINE_RETURN_IF_ERROR(context->Within([&] {
    const CuFileApi::Result result = api.cuFileDriverOpen();
    return result.error == CuFileApi::kDriverAlreadyOpen ? absl::OkStatus()
                                                         : Check(result, "open cuFile's driver");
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
  SHARDLINE_RETURN_IF_ERROR(context_->Within([&] {
    return Check(api_.cuFileBufRegister(memory.data(), memory.size(), 0),
                 absl::StrCat("register ", memory.size(), " bytes of the GPU"));
  }));
  registered_.push_back(memory);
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

absl::Status CuFile::Move(Operation::Kind kind, const File& file, int64_t offset,
                          const Buffer& memory) {
  return context_->Within([&] {
    void* handle = nullptr;
    CuFileApi::Descriptor descriptor = {.fd = file.fd(true)};
    SHARDLINE_RETURN_IF_ERROR(Check(api_.cuFileHandleRegister(&handle, &descriptor),
                                    absl::StrCat("use GPUDirect Storage for ", file.name()),
                                    absl::StatusCode::kUnimplemented));
    const absl::Cleanup deregister = [&] { api_.cuFileHandleDeregister(handle); };
    const bool reads = kind == Operation::Kind::kRead;
    char* base = BaseOf(memory);
    for (int64_t moved = 0; moved < memory.size();) {
      const int64_t left = memory.size() - moved;
      const int64_t at = offset + moved;
      const int64_t within = memory.data() - base + moved;
      const std::string action = file.Describe(kind, at, left);
      const int64_t result = reads ? api_.cuFileRead(handle, base, left, at, within)
                                   : api_.cuFileWrite(handle, base, left, at, within);
      if (result == -1) return DiskError(action, errno);
      if (result < 0) return Check({static_cast<int>(-result)}, action);
      if (result == 0) return reads ? EndOfFileError(action, at) : DiskError(action, EIO);
      moved += result;
    }
    return absl::OkStatus();
  });
}

}  // namespace shardline
