#include "comm/nccl/nccl_api.h"

#include "absl/strings/str_cat.h"
#include "core/base/shared_library.h"

namespace shardline {

absl::StatusOr<NcclApi> FindNcclApi(const std::string& library) {
  const absl::StatusOr<SharedLibrary> nccl = SharedLibrary::Find(library);
  if (!nccl.ok()) {
    return absl::NotFoundError(absl::StrCat("NCCL is missing: ", nccl.status().message()));
  }
  NcclApi api;
  absl::Status bound;
#define SHARDLINE_BIND(name) bound.Update(nccl->Bind(#name, api.name));
  SHARDLINE_NCCL_FUNCTIONS(SHARDLINE_BIND)
#undef SHARDLINE_BIND
  if (bound.ok()) return api;
  return absl::FailedPreconditionError(
      absl::StrCat(bound.message(), ". Shardline needs NCCL 2.27 or later"));
}

}  // namespace shardline
