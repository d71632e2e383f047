#ifndef SHARDLINE_CORE_BASE_FINGERPRINT_H_
#define SHARDLINE_CORE_BASE_FINGERPRINT_H_

#include <cstddef>
#include <cstdint>
#include <span>

namespace shardline {

// FNV-1a. Unlike absl::Hash it is the same in every process, so ranks can compare it.
// `hash` continues an earlier one.
inline uint64_t Fingerprint(std::span<const std::byte> bytes, uint64_t hash = 0xcbf29ce484222325) {
  for (const std::byte byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return hash;
}

}  // namespace shardline

#endif  // SHARDLINE_CORE_BASE_FINGERPRINT_H_
