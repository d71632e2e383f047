#include "aio/faulty_system_calls.h"

#include <algorithm>

#include "core/base/math.h"

namespace shardline {

void FaultySystemCalls::Fail(Call call, int64_t n, int error, int64_t times) {
  const absl::MutexLock lock(&mutex_);
  plan_.rules.push_back({call, counts_[static_cast<int>(call)] + n, times, error});
}

void FaultySystemCalls::RefuseOpen(int flags, int error) {
  const absl::MutexLock lock(&mutex_);
  plan_.refused_flags = flags;
  plan_.refusal = error;
}

void FaultySystemCalls::Shorten(int64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  plan_.most_bytes = bytes;
}

void FaultySystemCalls::FlipBit(int64_t n) {
  const absl::MutexLock lock(&mutex_);
  plan_.reads_until_flip = n;
}

void FaultySystemCalls::Stall(Call call, int64_t n) { Fail(call, n, 0); }

void FaultySystemCalls::Heal() {
  const absl::MutexLock lock(&mutex_);
  plan_ = {};
  ++healings_;
}

int64_t FaultySystemCalls::count(Call call) const {
  const absl::MutexLock lock(&mutex_);
  return counts_[static_cast<int>(call)];
}

int64_t FaultySystemCalls::faults() const {
  const absl::MutexLock lock(&mutex_);
  return faults_;
}

std::vector<Operation> FaultySystemCalls::operations() const {
  const absl::MutexLock lock(&mutex_);
  return operations_;
}

int FaultySystemCalls::Enter(Call call) {
  if (before_call) before_call();
  const absl::MutexLock lock(&mutex_);
  ++counts_[static_cast<int>(call)];
  ++counts_[static_cast<int>(Call::kAny)];
  for (const Rule rule : plan_.rules) {
    const int64_t past = counts_[static_cast<int>(rule.call)] - rule.first;
    if ((rule.call != call && rule.call != Call::kAny) || past < 0 || past >= rule.times) continue;
    ++faults_;
    if (rule.error == 0) {
      const auto healed = [this, before = healings_] {
        mutex_.AssertReaderHeld();
        return healings_ != before;
      };
      mutex_.AwaitWithTimeout(absl::Condition(&healed), absl::Minutes(1));
    }
    return -rule.error;
  }
  return 0;
}

int FaultySystemCalls::Open(const std::string& path, int flags, mode_t mode) {
  if (const int fault = Enter(Call::kOpen)) return fault;
  {
    const absl::MutexLock lock(&mutex_);
    if (plan_.refusal != 0 && (flags & plan_.refused_flags) == plan_.refused_flags) {
      ++faults_;
      return -plan_.refusal;
    }
  }
  return real_->Open(path, flags, mode);
}

int FaultySystemCalls::Stat(int fd, struct stat& status) {
  if (const int fault = Enter(Call::kStat)) return fault;
  return real_->Stat(fd, status);
}

int FaultySystemCalls::MakeDirectory(const std::string& path, mode_t mode) {
  if (const int fault = Enter(Call::kMakeDirectory)) return fault;
  return real_->MakeDirectory(path, mode);
}

int FaultySystemCalls::Unlink(const std::string& path) {
  if (const int fault = Enter(Call::kUnlink)) return fault;
  return real_->Unlink(path);
}

int FaultySystemCalls::RemoveDirectory(const std::string& path) {
  if (const int fault = Enter(Call::kUnlink)) return fault;
  return real_->RemoveDirectory(path);
}

int FaultySystemCalls::Rename(const std::string& from, const std::string& to) {
  if (const int fault = Enter(Call::kRename)) return fault;
  return real_->Rename(from, to);
}

int FaultySystemCalls::Allocate(int fd, int mode, int64_t offset, int64_t bytes) {
  if (const int fault = Enter(Call::kAllocate)) return fault;
  return real_->Allocate(fd, mode, offset, bytes);
}

int FaultySystemCalls::Advise(int fd, int64_t offset, int64_t bytes, int advice) {
  if (const int fault = Enter(Call::kAdvise)) return fault;
  return real_->Advise(fd, offset, bytes, advice);
}

int64_t FaultySystemCalls::Run(const Operation& operation) {
  Operation changed = operation;
  if (const int fault = RingStart(changed)) return fault;
  return RingFinish(changed, real_->Run(changed));
}

int FaultySystemCalls::RingSetup(unsigned entries, io_uring_params& params) {
  if (const int fault = Enter(Call::kRingSetup)) return fault;
  return real_->RingSetup(entries, params);
}

int FaultySystemCalls::RingMap(int ring, int64_t offset, int64_t bytes, void*& address) {
  if (const int fault = Enter(Call::kRingMap)) return fault;
  return real_->RingMap(ring, offset, bytes, address);
}

int FaultySystemCalls::RingRegister(int ring, unsigned opcode, const void* argument,
                                    unsigned size) {
  if (const int fault = Enter(Call::kRingRegister)) return fault;
  return real_->RingRegister(ring, opcode, argument, size);
}

int FaultySystemCalls::RingEnter(int ring, unsigned submit, unsigned wait_for, unsigned flags) {
  if (const int fault = Enter(Call::kRingEnter)) return fault;
  {
    const absl::MutexLock lock(&mutex_);
    if (plan_.most_bytes > 0 && submit > 1) {
      submit = 1;
      wait_for = 0;  // The kernel does not wait after a short submission.
    }
  }
  return real_->RingEnter(ring, submit, wait_for, flags);
}

int FaultySystemCalls::RingStart(Operation& operation) {
  {
    const absl::MutexLock lock(&mutex_);
    operations_.push_back(operation);
    // Direct I/O needs whole pages. RingFinish hides the excess.
    if (plan_.most_bytes > 0) {
      operation.bytes = std::min(operation.bytes, RoundUp(plan_.most_bytes, kPageBytes));
    }
  }
  if (operation.kind == Operation::Kind::kSync) return Enter(Call::kSync);
  return Enter(operation.kind == Operation::Kind::kRead ? Call::kRead : Call::kWrite);
}

int64_t FaultySystemCalls::RingFinish(const Operation& operation, int64_t result) {
  if (operation.kind == Operation::Kind::kSync && result == 0 && after_sync)
    after_sync(operation.fd);
  const absl::MutexLock lock(&mutex_);
  if (plan_.most_bytes > 0) result = std::min(result, plan_.most_bytes);
  if (operation.kind == Operation::Kind::kRead && result > 0 && --plan_.reads_until_flip == 0) {
    operation.data[result / 2] ^= 1;
    ++faults_;
  }
  return result;
}

}  // namespace shardline
