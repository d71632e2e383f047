#ifndef SHARDLINE_AIO_IO_H_
#define SHARDLINE_AIO_IO_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "aio/file.h"
#include "aio/options.pb.h"
#include "aio/settings.h"
#include "aio/system_calls.h"
#include "core/device/buffer.h"
#include "core/device/stream.h"

namespace shardline {

// Asynchronous reads and writes between files and host memory. Thread-safe.
//
// Requests run side by side. But where two share bytes of a file or of memory and one changes
// them, the later waits for the earlier, and so does everything behind it.
//
// A request's event is reached once the request has let go of its file and memory, perhaps on a
// thread of the Io. There are two exceptions: after `timeout_s` without progress, and after
// Cancel, the event fails at once. The kernel may then still touch the memory, which stays alive.
// Synchronize calls WaitHook between naps. One request's failure does not affect the others.
class Io {
 public:
  // Starts the workers. Fails for options that are out of range, or a back end that was asked for
  // by name and cannot be had.
  static absl::StatusOr<std::unique_ptr<Io>> Create(
      const IoOptions& options, std::shared_ptr<SystemCalls> calls = RealSystemCalls());

  // Waits for the requests whose events are not reached. Threads that the kernel holds beyond that
  // are left to end by themselves. Files and events may outlive the Io.
  ~Io();

  // A new file gets `permissions`, less the umask.
  absl::StatusOr<std::shared_ptr<File>> Open(const std::string& path, File::Mode mode,
                                             mode_t permissions = 0600);
  // The file behind `fd`, which must allow `mode`. The caller may close `fd` at once.
  absl::StatusOr<std::shared_ptr<File>> Reopen(int fd, File::Mode mode);
  // A file that no other user can open, and that goes with its File or its process. Creates
  // `directory` if it is missing. The name is "<what> in '<directory>'".
  absl::StatusOr<std::shared_ptr<File>> CreateNameless(const std::string& directory,
                                                       const std::string& what);

  // Any offset, size and address will do. If they are multiples of kPageBytes nothing is copied.
  // Reading past the end is an error.
  EventPtr Read(std::shared_ptr<File> file, int64_t offset, Buffer to);
  EventPtr Write(std::shared_ptr<File> file, int64_t offset, Buffer from);

  // Makes the earlier writes to the file durable, and its name. Their own events say whether they
  // succeeded.
  EventPtr Sync(std::shared_ptr<File> file);

  // Says that `memory` will be used often. Where the kernel agrees, its pages are faulted in and
  // pinned once and not for each request, and the Io holds it until Unregister. Its pages must not
  // be replaced meanwhile, as by MADV_DONTNEED or MAP_FIXED.
  void Register(const Buffer& memory);
  // No request may be using it.
  void Unregister(const Buffer& memory);

  // Fails the unfinished requests with `cause`. Later ones run as usual.
  void Cancel(const absl::Status& cause);

  // The options in force, with their defaults filled in.
  const IoSettings& settings() const;

  // A sentence for each fallback from io_uring or O_DIRECT that no earlier call has returned.
  std::vector<std::string> TakeNotices();

 private:
  struct State;

  explicit Io(std::unique_ptr<State> state);

  EventPtr Add(Operation::Kind kind, std::shared_ptr<File> file, int64_t offset, Buffer memory);

  const std::unique_ptr<State> state_;
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_IO_H_
