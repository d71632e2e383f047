#include "comm/nccl/nccl_api.h"

#include "absl/strings/str_cat.h"
#include "core/base/shared_library.h"
#include "core/base/status_macros.h"

namespace shardline {

absl::StatusOr<NcclApi> FindNcclApi(const std::string& library) {
  const absl::StatusOr<SharedLibrary> nccl = SharedLibrary::Find(library);
  if (!nccl.ok()) {
    return absl::NotFoundError(absl::StrCat("NCCL is missing: ", nccl.status().message()));
  }
  NcclApi api;
#define SHARDLINE_BIND(name) SHARDLINE_RETURN_IF_ERROR(nccl->Bind(#name, api.name));
  SHARDLINE_NCCL_FUNCTIONS(SHARDLINE_BIND)
#undef SHARDLINE_BIND
  nccl->Bind("ncclCommWindowRegister", api.ncclCommWindowRegister).IgnoreError();
  return api;
}

}  // namespace shardline
