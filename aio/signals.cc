#include "aio/signals.h"

#include <pthread.h>

#include <ctime>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace shardline {

std::thread StartThreadWithoutSignals(absl::AnyInvocable<void()> body) {
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  for (const int crash : {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS}) {
    sigdelset(&blocked, crash);
  }
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  const absl::Cleanup restore = [&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); };
  return std::thread([body = std::move(body)]() mutable {
    pthread_setname_np(pthread_self(), "shardline-aio");
    body();
  });
}

FileSizeSignalBlock::FileSizeSignalBlock() {
  sigemptyset(&blocked_);
  sigaddset(&blocked_, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &blocked_, &before_);
}

FileSizeSignalBlock::~FileSizeSignalBlock() {
  const timespec no_wait = {};
  sigtimedwait(&blocked_, nullptr, &no_wait);  // Discards it, if it is pending.
  pthread_sigmask(SIG_SETMASK, &before_, nullptr);
}

}  // namespace shardline
