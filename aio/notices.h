#ifndef SHARDLINE_AIO_NOTICES_H_
#define SHARDLINE_AIO_NOTICES_H_

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

namespace shardline {

// What the user should hear once. Thread-safe.
class Notices {
 public:
  // Keeps only the first text on each topic.
  void Add(const std::string& topic, std::string text) {
    const absl::MutexLock lock(&mutex_);
    if (topics_.insert(topic).second) texts_.push_back(std::move(text));
  }

  // The texts since the last call, oldest first. Their topics stay known.
  std::vector<std::string> Take() {
    const absl::MutexLock lock(&mutex_);
    return std::exchange(texts_, {});
  }

 private:
  absl::Mutex mutex_;
  std::set<std::string> topics_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> texts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_NOTICES_H_
