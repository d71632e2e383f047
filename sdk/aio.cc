#include "shardline/aio.h"

#include <array>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "aio/future.h"
#include "aio/io.h"
#include "aio/pinned_memory.h"
#include "core/base/status_macros.h"
#include "sdk/border.h"
#include "sdk/io_options.h"

namespace shardline::sdk {
namespace {

using InnerMode = shardline::File::Mode;

// In the order of the SDK's enumeration.
constexpr std::array kModes = {InnerMode::kRead, InnerMode::kWrite, InnerMode::kReadWrite};

class EventRequest final : public Request {
 public:
  explicit EventRequest(EventPtr event) : event_(std::move(event)) {}

  bool Done() const override { return event_->Reached(); }
  Status Wait() const override { return Out(event_->Synchronize()); }

 private:
  const EventPtr event_;
};

template <typename Start>
std::unique_ptr<Request> Begin(const Start& start) {
  const auto event = Caught([&]() -> absl::StatusOr<EventPtr> { return start(); });
  return std::make_unique<EventRequest>(event.ok() ? *event : Future::Finished(event.status()));
}

class OpenFile final : public File {
 public:
  OpenFile(std::shared_ptr<shardline::Io> io, std::shared_ptr<shardline::File> file)
      : io_(std::move(io)), file_(std::move(file)) {}

  Result<int64_t> Size() const override {
    return Guarded([&] { return file_->Size(); });
  }

  std::unique_ptr<Request> Read(int64_t offset, Buffer to) override {
    return Move(&shardline::Io::Read, offset, std::move(to));
  }

  std::unique_ptr<Request> Write(int64_t offset, Buffer from) override {
    return Move(&shardline::Io::Write, offset, std::move(from));
  }

  std::unique_ptr<Request> Sync() override {
    return Begin([&] { return io_->Sync(file_); });
  }

 private:
  std::unique_ptr<Request> Move(decltype(&shardline::Io::Read) way, int64_t offset, Buffer given) {
    return Begin([&]() -> absl::StatusOr<EventPtr> {
      SHARDLINE_ASSIGN_OR_RETURN(shardline::Buffer memory, In(std::move(given)));
      return (*io_.*way)(file_, offset, std::move(memory));
    });
  }

  const std::shared_ptr<shardline::Io> io_;
  const std::shared_ptr<shardline::File> file_;
};

class RunningIo final : public Io {
 public:
  explicit RunningIo(std::shared_ptr<shardline::Io> io) : io_(std::move(io)) {}

  Result<std::unique_ptr<File>> Open(const std::string& path, File::Mode mode) override {
    return Guarded([&]() -> absl::StatusOr<std::unique_ptr<File>> {
      SHARDLINE_ASSIGN_OR_RETURN(auto file, io_->Open(path, kModes.at(static_cast<size_t>(mode))));
      return std::make_unique<OpenFile>(io_, std::move(file));
    });
  }

  Result<Buffer> AllocatePinned(int64_t bytes) override {
    return Guarded([&]() -> absl::StatusOr<Buffer> {
      if (bytes < 0) return absl::InvalidArgumentError("a buffer's size is negative");
      SHARDLINE_ASSIGN_OR_RETURN(const shardline::Buffer memory,
                                 AllocateRegistered(io_, nullptr, bytes, "a pinned buffer"));
      return Buffer{memory.data(), bytes, std::make_shared<shardline::Buffer>(memory)};
    });
  }

  std::vector<std::string> TakeNotices() override { return io_->TakeNotices(); }

 private:
  const std::shared_ptr<shardline::Io> io_;
};

}  // namespace

Result<std::unique_ptr<Io>> Io::Create(const IoOptions& options) {
  return Guarded([&]() -> absl::StatusOr<std::unique_ptr<Io>> {
    SHARDLINE_ASSIGN_OR_RETURN(auto io, shardline::Io::Create(In(options)));
    return std::make_unique<RunningIo>(std::move(io));
  });
}

}  // namespace shardline::sdk
