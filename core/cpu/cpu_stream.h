#ifndef SHARDLINE_CORE_CPU_CPU_STREAM_H_
#define SHARDLINE_CORE_CPU_CPU_STREAM_H_

#include <cstdint>
#include <memory>

#include "absl/time/time.h"
#include "core/device/stream.h"

namespace shardline {

// A stream with a thread of its own. Each task first sleeps for a seeded random time up to
// `max_delay`.
std::unique_ptr<Stream> MakeQueuedStream(absl::Duration max_delay = absl::ZeroDuration(),
                                         uint64_t seed = 0);

// A stream that does its work, waits included, within the call, as torch does on the CPU.
std::unique_ptr<Stream> MakeInlineStream();

}  // namespace shardline

#endif  // SHARDLINE_CORE_CPU_CPU_STREAM_H_
