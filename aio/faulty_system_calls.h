#ifndef SHARDLINE_AIO_FAULTY_SYSTEM_CALLS_H_
#define SHARDLINE_AIO_FAULTY_SYSTEM_CALLS_H_

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "aio/system_calls.h"

namespace shardline {

// Passes calls on to the kernel, counts them, and spoils those that it is told to. Every `n`
// counts from the moment of asking, and 1 is the next call. Thread-safe.
//
// How often kRingEnter is called depends on timing, and so does the order of calls. A sweep
// should go on until faults() stays 0. Some faults are survived: those of hints, registration
// and waiting, and with the backend AUTO those of io_uring's setup.
class FaultySystemCalls final : public SystemCalls {
 public:
  // kRead, kWrite and kSync are operations, on either back end.
  enum class Call : uint8_t {
    kOpen,
    kStat,
    kMakeDirectory,
    kUnlink,  // Of a file or a directory.
    kRename,
    kAllocate,
    kAdvise,
    kRead,
    kWrite,
    kSync,
    kRingSetup,
    kRingMap,
    kRingRegister,
    kRingEnter,
    kAny
  };
  static constexpr int64_t kForever = std::numeric_limits<int32_t>::max();

  // Fails `times` such calls in a row from the n-th, without making them.
  void Fail(Call call, int64_t n, int error, int64_t times = 1);
  // Fails every open that has all of `flags`.
  void RefuseOpen(int flags, int error);
  // No read or write moves more than `bytes`, and no RingEnter submits more than one operation.
  void Shorten(int64_t bytes);
  // Flips one bit in the middle of what the n-th successful read returns.
  void FlipBit(int64_t n);
  // Contains the n-th such call, and the thread that makes it, until Heal or for a minute.
  void Stall(Call call, int64_t n);
  // Withdraws all of the above.
  void Heal();

  // Set these before any call. They may run on several threads at once.
  std::function<void()> before_call;
  std::function<void(int fd)> after_sync;

  int64_t count(Call call = Call::kAny) const;
  // The failures, flips and stalls so far.
  int64_t faults() const;
  // All that were asked for, in order.
  std::vector<Operation> operations() const;

  int Open(const std::string& path, int flags, mode_t mode) override;
  int Stat(int fd, struct stat& status) override;
  int MakeDirectory(const std::string& path, mode_t mode) override;
  int Unlink(const std::string& path) override;
  int RemoveDirectory(const std::string& path) override;
  int Rename(const std::string& from, const std::string& to) override;
  int Allocate(int fd, int mode, int64_t offset, int64_t bytes) override;
  int Advise(int fd, int64_t offset, int64_t bytes, int advice) override;
  int64_t Run(const Operation& operation) override;
  int RingSetup(unsigned entries, io_uring_params& params) override;
  int RingMap(int ring, int64_t offset, int64_t bytes, void*& address) override;
  int RingRegister(int ring, unsigned opcode, const void* argument, unsigned size) override;
  int RingEnter(int ring, unsigned submit, unsigned wait_for, unsigned flags) override;
  int RingStart(Operation& operation) override;
  int64_t RingFinish(const Operation& operation, int64_t result) override;

 private:
  struct Rule {
    Call call;
    int64_t first;
    int64_t times;
    int error;  // 0 stalls.
  };
  struct Plan {
    std::vector<Rule> rules;
    int refused_flags = 0;
    int refusal = 0;
    int64_t most_bytes = 0;
    int64_t reads_until_flip = 0;
  };

  // Counts a call, and returns its fault or 0.
  int Enter(Call call);

  const std::shared_ptr<SystemCalls> real_ = RealSystemCalls();
  mutable absl::Mutex mutex_;
  Plan plan_ ABSL_GUARDED_BY(mutex_);
  std::array<int64_t, static_cast<int>(Call::kAny) + 1> counts_ ABSL_GUARDED_BY(mutex_) = {};
  int64_t faults_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t healings_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Operation> operations_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_FAULTY_SYSTEM_CALLS_H_
