#ifndef SHARDLINE_AIO_SIGNALS_H_
#define SHARDLINE_AIO_SIGNALS_H_

#include <csignal>
#include <thread>

#include "absl/functional/any_invocable.h"

namespace shardline {

// Starts a thread that takes no signal but those of its own crash. For it a write beyond
// RLIMIT_FSIZE is only an error.
std::thread StartThreadWithoutSignals(absl::AnyInvocable<void()> body);

// While it lives, the same holds for this thread's writes.
class FileSizeSignalBlock {
 public:
  FileSizeSignalBlock();
  FileSizeSignalBlock(const FileSizeSignalBlock&) = delete;
  FileSizeSignalBlock& operator=(const FileSizeSignalBlock&) = delete;
  ~FileSizeSignalBlock();

 private:
  sigset_t blocked_;
  sigset_t before_;
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_SIGNALS_H_
