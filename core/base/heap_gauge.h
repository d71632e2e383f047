#ifndef SHARDLINE_CORE_BASE_HEAP_GAUGE_H_
#define SHARDLINE_CORE_BASE_HEAP_GAUGE_H_

#include <cstdint>

namespace shardline {

// The bytes that malloc has given out, up to a constant. Before glibc 2.33, and with another
// allocator, it is right only while it changes by less than 2 GiB between calls. Not thread-safe.
class HeapGauge {
 public:
  // What is freed in the heap mostly stays with the process, unlike blocks that have mappings of
  // their own. So the heap counts with its peak since the last `restart`.
  int64_t operator()(bool restart);

 private:
  int64_t mapped_ = 0;
  int64_t heap_ = 0;
  int64_t heap_peak_ = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_BASE_HEAP_GAUGE_H_
