#include "aio/cufile_api.h"

#include "core/base/shared_library.h"
#include "core/base/status_macros.h"

namespace shardline {

absl::StatusOr<CuFileApi> LoadCuFileApi(const std::string& library) {
  SHARDLINE_ASSIGN_OR_RETURN(const SharedLibrary cufile, SharedLibrary::Open(library));
  CuFileApi api;
#define SHARDLINE_BIND(name) SHARDLINE_RETURN_IF_ERROR(cufile.Bind(#name, api.name))
  SHARDLINE_BIND(cuFileDriverOpen);
  SHARDLINE_BIND(cuFileDriverGetProperties);
  SHARDLINE_BIND(cuFileHandleRegister);
  SHARDLINE_BIND(cuFileHandleDeregister);
  SHARDLINE_BIND(cuFileBufRegister);
  SHARDLINE_BIND(cuFileBufDeregister);
  SHARDLINE_BIND(cuFileRead);
  SHARDLINE_BIND(cuFileWrite);
#undef SHARDLINE_BIND
  return api;
}

}  // namespace shardline
