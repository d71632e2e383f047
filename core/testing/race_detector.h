#ifndef SHARDLINE_CORE_TESTING_RACE_DETECTOR_H_
#define SHARDLINE_CORE_TESTING_RACE_DETECTOR_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardline {

// Memory that queued work will touch.
struct Access {
  const void* data;
  int64_t bytes;
  bool writes;
};

// For each stream, how much of its work is known to come earlier.
class VectorClock {
 public:
  int64_t operator[](size_t stream) const { return stream < times_.size() ? times_[stream] : 0; }
  void Tick(size_t stream);
  void Merge(const VectorClock& other);

 private:
  std::vector<int64_t> times_;
};

// Finds work on two streams that touches the same memory with no event between them. It looks at
// the order of the calls alone, so it does not depend on timing.
class RaceDetector {
 public:
  // Returns the name of earlier work that the access races with.
  std::optional<std::string> Record(const Access& access, const std::string& name, size_t stream,
                                    const VectorClock& clock);
  // For memory that has gone back to the system.
  void Forget(const void* data, int64_t bytes);

 private:
  struct Past {
    uintptr_t begin;
    uintptr_t end;
    bool wrote;
    size_t stream;
    int64_t time;
    std::string name;
  };

  std::vector<Past> history_;
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_TESTING_RACE_DETECTOR_H_
