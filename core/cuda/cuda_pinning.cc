#include "core/cuda/cuda_pinning.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/math.h"
#include "core/base/numa.h"
#include "core/base/status_macros.h"
#include "core/device/host_memory.h"

namespace shardline {

absl::StatusOr<Buffer> PinWhole(const std::shared_ptr<CudaContext>& context, int64_t bytes,
                                std::string_view purpose) {
  void* data = nullptr;
  SHARDLINE_RETURN_IF_ERROR(
      context->Call(absl::StrCat("pin ", bytes, " bytes for ", purpose), [&](const CudaApi& api) {
        return api.cuMemHostAlloc(&data, std::max<int64_t>(bytes, 1), 0);
      }));
  const auto free = [context](void* pinned) {
    context->Release([pinned](const CudaApi& api) {
      return api.Check(api.cuMemFreeHost(pinned), "unpin memory");
    });
  };
  return Buffer(data, bytes, std::shared_ptr<void>(data, free));
}

absl::StatusOr<Buffer> PinInSlabs(const std::shared_ptr<CudaContext>& context, int64_t bytes,
                                  std::string_view purpose) {
  const int64_t mapped = RoundUp(std::max<int64_t>(bytes, 1), getpagesize());
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer memory, MapZeros(mapped, purpose));
  // A fork would copy pinned pages at once.
  madvise(memory.data(), mapped, MADV_DONTFORK);
  if (const std::optional<int> node = context->numa_node()) {
    PreferNode(memory.data(), mapped, *node);
  }

  const auto slabs = std::make_shared<std::vector<void*>>();
  const Buffer pinned = memory.OnRelease([context, slabs](Buffer mapping) {
    context->Release([slabs, mapping = std::move(mapping)](const CudaApi& api) {
      absl::Status status;
      for (void* slab : *slabs) {
        status.Update(api.Check(api.cuMemHostUnregister(slab), "unpin memory"));
      }
      return status;
    });
  });
  const std::string what = absl::StrCat("pin ", bytes, " bytes for ", purpose);
  for (int64_t done = 0; done < mapped;) {
    char* slab = memory.data() + done;
    const int64_t size = BytesInSlab(slab, mapped - done);
    SHARDLINE_RETURN_IF_ERROR(context->Call(
        what, [&](const CudaApi& api) { return api.cuMemHostRegister(slab, size, 0); }));
    slabs->push_back(slab);
    done += size;
  }
  return pinned.Slice(0, bytes);
}

}  // namespace shardline
