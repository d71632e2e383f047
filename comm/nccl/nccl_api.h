#ifndef SHARDLINE_COMM_NCCL_NCCL_API_H_
#define SHARDLINE_COMM_NCCL_NCCL_API_H_

#include <nccl.h>

#include <string>

#include "absl/status/statusor.h"

#define SHARDLINE_NCCL_FUNCTIONS(X) \
  X(ncclGetVersion)                 \
  X(ncclGetErrorString)             \
  X(ncclGetLastError)               \
  X(ncclGetUniqueId)                \
  X(ncclCommInitRankConfig)         \
  X(ncclCommGetAsyncError)          \
  X(ncclCommFinalize)               \
  X(ncclCommAbort)                  \
  X(ncclGroupStart)                 \
  X(ncclGroupEnd)                   \
  X(ncclBroadcast)                  \
  X(ncclAllGather)                  \
  X(ncclAllReduce)                  \
  X(ncclReduceScatter)              \
  X(ncclSend)                       \
  X(ncclRecv)                       \
  X(ncclMemAlloc)                   \
  X(ncclMemFree)                    \
  X(ncclCommRegister)               \
  X(ncclCommWindowRegister)

namespace shardline {

// The part of NCCL that Shardline calls. Tests inject their own.
struct NcclApi {
  // NOLINTNEXTLINE(bugprone-macro-parentheses): it declares the name.
#define SHARDLINE_FIELD(name) decltype(&::name) name = nullptr;
  SHARDLINE_NCCL_FUNCTIONS(SHARDLINE_FIELD)
#undef SHARDLINE_FIELD
};

// Takes the NCCL that the process has loaded, such as torch's, and never loads a second one.
absl::StatusOr<NcclApi> FindNcclApi(const std::string& library = "libnccl.so.2");

}  // namespace shardline

#endif  // SHARDLINE_COMM_NCCL_NCCL_API_H_
