#include "aio/pinned_buffers.h"

#include <unistd.h>

#include "aio/pinned_memory.h"
#include "core/base/status_macros.h"

namespace shardline {

absl::StatusOr<Buffer> PinnedBuffers::Allocate(int64_t bytes, std::string_view purpose,
                                               Device* device) const {
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer memory, AllocatePinned(device, bytes, purpose));
  if (const std::shared_ptr<Io> io = io_.lock()) io->Register(memory);
  return memory.OnRelease([weak = io_, pid = getpid()](const Buffer& released) {
    if (getpid() != pid) {
      // A child shares its parent's rings, and must not call a GPU's driver.
      [[maybe_unused]] const auto* abandoned = new Buffer(released);
    } else if (const std::shared_ptr<Io> io = weak.lock()) {
      io->Unregister(released);
    }
  });
}

}  // namespace shardline
