#ifndef SHARDLINE_CORE_TESTING_FAKE_GPU_H_
#define SHARDLINE_CORE_TESTING_FAKE_GPU_H_

#include <cuda.h>

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "core/device/stream.h"
#include "core/testing/race_detector.h"

namespace shardline {

// A simulated GPU for tests, behind the driver functions of fake_cuda.h and the NCCL of
// comm/testing/fake_nccl.h. Its streams are threads with seeded delays, and its memory is the
// host's.
//
// It notes as a violation whatever the real APIs forbid or leave undefined: an access outside an
// allocation, a data race between streams, a call without a context or from a host function.
// Thread-safe.
class FakeGpu {
 public:
  struct Options {
    uint64_t seed = 0;
    absl::Duration max_delay = absl::Microseconds(50);
    int compute_capability = 9;
    int driver_version = 12000;
    int numa_node = -1;
    int nccl_version = 22907;
    bool maps_peers = true;
    int64_t memory_bytes = int64_t{80} << 30;
    // The caller computes on the host, as torch's CPU build does: the default stream works within
    // each call, and any address counts as device memory.
    bool host_computes = false;
  };

  struct Work {
    std::string name;
    std::vector<Access> accesses;
    absl::AnyInvocable<void()> run;
    // It takes memory_mutex itself. Collectives run one at a time, in the order of their launches
    // on all streams, which is the worst that NCCL's manual allows.
    bool collective = false;
  };

  // Each GPU of a process gets a new ordinal.
  explicit FakeGpu(const Options& options);
  ~FakeGpu();
  static FakeGpu* Find(int ordinal);
  static int Count();

  int ordinal() const { return ordinal_; }
  const Options& options() const { return options_; }

  // For tests.

  // The call of `function`, in CUDA or NCCL, that follows `skip` others returns `error`.
  void FailCall(const std::string& function, int error, int skip = 0);
  // As after an illegal access: every later call fails.
  void Fault();
  // The wait for an event that follows `skip` others does nothing.
  void DropWait(int skip);
  // While `blocked`, calls of `function` do not return, as when a stuck call holds the driver's
  // lock.
  void Block(const std::string& function, bool blocked = true);
  // Queues a kernel of someone else's that never ends. The object must then never be destroyed.
  void Stall(CUstream stream);
  // Also of what Count has added.
  int calls(const std::string& function) const;
  // How often this thread has waited for the GPU or asked about a new event, or any thread has
  // freed memory.
  int host_waits() const;
  std::vector<std::string> violations() const;
  // Handles and allocations that are still open, by kind.
  std::map<std::string, int> open() const;

  // For the fake APIs.

  // Counts a call. Returns the error that it must give, or 0.
  int Enter(const std::string& function);
  void Count(const std::string& name, int amount);
  bool faulted() const;
  void Violation(std::string text);
  void Track(const std::string& kind, int change);

  // Null if the GPU is full. Free, Unregister and AwaitAll wait for all streams.
  void* Allocate(int64_t bytes, bool pinned);
  void Free(void* data);
  void Register(void* data, int64_t bytes);
  void Unregister(void* data);
  void AwaitAll();
  // Whether the range lies within one allocation or registration, and whether it begins in one of
  // the latter.
  bool Knows(const Access& access) const;
  bool IsRegistered(const void* data) const;

  CUstream CreateStream();
  void DestroyStream(CUstream stream);
  void Submit(CUstream stream, Work work);
  // For work that this thread asks for and another may submit: it follows all this one has seen.
  void Announce(CUstream stream);
  // Blocks as the driver does for pageable memory. The thread's later work follows the stream's.
  void Synchronize(CUstream stream);

  CUevent CreateEvent();
  void DestroyEvent(CUevent event);
  void Record(CUevent event, CUstream stream);
  void Wait(CUstream stream, CUevent event);
  bool Reached(CUevent event);

  // Held while work touches memory, so that a race is a violation and not undefined behaviour.
  absl::Mutex memory_mutex;

 private:
  struct Queue {
    size_t index;
    VectorClock clock;
    std::shared_ptr<Stream> thread;
  };
  struct Mark {
    EventPtr reached;
    VectorClock clock;
    std::set<std::thread::id> askers;
  };
  struct Host {
    VectorClock clock;
    int waits = 0;
  };

  Queue& QueueOf(CUstream stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool KnowsLocked(const Access& access) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Returns what is known to have finished by then.
  VectorClock Await(CUstream stream);

  const Options options_;
  int ordinal_ = 0;
  mutable absl::Mutex mutex_;
  std::map<std::string, int> calls_ ABSL_GUARDED_BY(mutex_);
  std::map<std::pair<std::string, int>, int> failures_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> blocked_ ABSL_GUARDED_BY(mutex_);
  int frees_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<const char*, int64_t> registered_ ABSL_GUARDED_BY(mutex_);
  bool faulted_ ABSL_GUARDED_BY(mutex_) = false;
  int waits_until_drop_ ABSL_GUARDED_BY(mutex_) = -1;
  std::vector<std::string> violations_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, int> open_ ABSL_GUARDED_BY(mutex_);
  std::map<const char*, std::pair<int64_t, bool>> allocations_ ABSL_GUARDED_BY(mutex_);
  int64_t allocated_ ABSL_GUARDED_BY(mutex_) = 0;
  uintptr_t handles_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t streams_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<CUstream, Queue> queues_ ABSL_GUARDED_BY(mutex_);
  std::map<CUevent, Mark> marks_ ABSL_GUARDED_BY(mutex_);
  std::map<std::thread::id, Host> hosts_ ABSL_GUARDED_BY(mutex_);
  EventPtr last_collective_ ABSL_GUARDED_BY(mutex_);
  RaceDetector races_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_TESTING_FAKE_GPU_H_
