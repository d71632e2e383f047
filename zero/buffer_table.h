#ifndef SHARDLINE_ZERO_BUFFER_TABLE_H_
#define SHARDLINE_ZERO_BUFFER_TABLE_H_

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "comm/shared_memory.h"
#include "core/buffer.h"
#include "zero/context.h"
#include "zero/param_id.h"

namespace shardline {

// A buffer for each parameter that needs one, cut from a few large allocations.
class BufferTable {
 public:
  enum class Extent : uint8_t { kShard, kWhole };
  enum class Precision : uint8_t { kOfParam, kFloat32 };

  // With `shared`, all ranks get the same buffers, and Ensure is collective.
  BufferTable(const Context& context, std::string purpose, Extent extent, Precision precision,
              SharedMemory* shared = nullptr);

  // Gives a buffer to those of `ids` that have none, and zeroes it on the compute stream.
  absl::Status Ensure(std::span<const ParamId> ids);

  // Empty for a parameter that has none.
  const Buffer& operator[](ParamId id) const { return buffers_[id]; }
  Elements elements(ParamId id) const { return {buffers_[id].data(), Type(id)}; }

 private:
  DType Type(ParamId id) const;
  int64_t Bytes(ParamId id) const;

  const Context& context_;
  const std::string purpose_;
  const Extent extent_;
  const Precision precision_;
  SharedMemory* const shared_;
  PerParam<Buffer> buffers_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_BUFFER_TABLE_H_
