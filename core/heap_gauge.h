#ifndef SHARDLINE_CORE_HEAP_GAUGE_H_
#define SHARDLINE_CORE_HEAP_GAUGE_H_

#include <cstdint>

namespace shardline {

// The bytes that malloc has given out, up to a constant. Before glibc 2.33, and with another
// allocator, it is right only while it changes by less than 2 GiB between calls. Not thread-safe.
class HeapGauge {
 public:
  int64_t operator()();

 private:
  int64_t total_ = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_HEAP_GAUGE_H_
