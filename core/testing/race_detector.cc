#include "core/testing/race_detector.h"

#include <algorithm>

namespace shardline {

void VectorClock::Tick(size_t stream) {
  times_.resize(std::max(times_.size(), stream + 1));
  ++times_[stream];
}

void VectorClock::Merge(const VectorClock& other) {
  times_.resize(std::max(times_.size(), other.times_.size()));
  for (size_t i = 0; i < times_.size(); ++i) times_[i] = std::max(times_[i], other[i]);
}

std::optional<std::string> RaceDetector::Record(const Access& access, const std::string& name,
                                                size_t stream, const VectorClock& clock) {
  const auto begin = reinterpret_cast<uintptr_t>(access.data);
  const uintptr_t end = begin + access.bytes;
  std::optional<std::string> rival;
  std::erase_if(history_, [&](const Past& past) {
    if (past.end <= begin || end <= past.begin) return false;
    const bool ordered = past.time <= clock[past.stream];
    if (!ordered && (past.wrote || access.writes)) rival = past.name;
    // Whatever would race with it races with the new access too.
    return ordered && begin <= past.begin && past.end <= end && (access.writes || !past.wrote);
  });
  history_.push_back({begin, end, access.writes, stream, clock[stream], name});
  return rival;
}

void RaceDetector::Forget(const void* data, int64_t bytes) {
  const auto begin = reinterpret_cast<uintptr_t>(data);
  std::erase_if(history_,
                [&](const Past& past) { return begin < past.end && past.begin < begin + bytes; });
}

}  // namespace shardline
