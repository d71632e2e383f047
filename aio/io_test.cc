#include "aio/io.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "aio/disk_error.h"
#include "aio/faulty_system_calls.h"
#include "aio/test_files.h"
#include "core/base/file_descriptor.h"
#include "core/base/math.h"
#include "core/base/poll.h"
#include "core/base/status_macros.h"
#include "core/base/wait_hook.h"
#include "core/device/host_memory.h"

namespace shardline {
namespace {

using Call = FaultySystemCalls::Call;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr int64_t kBlock = 4 * kPageBytes;
constexpr int64_t kForever = FaultySystemCalls::kForever;
constexpr absl::Duration kPatience = absl::Seconds(20);

class IoTest : public testing::TestWithParam<IoOptions::Backend> {
 protected:
  void SetUp() override {
    options_.set_backend(GetParam());
    options_.set_block_size(kBlock);
    options_.set_queue_depth(4);
    options_.set_timeout_s(absl::ToDoubleSeconds(kPatience));
    if (const auto io = Io::Create(options_); !io.ok()) {
      const int error = ErrnoOf(io.status());
      ASSERT_TRUE(error == ENOSYS || error == EPERM) << io.status();
      GTEST_SKIP() << io.status();
    }
    Restart();
  }
  void TearDown() override { calls_->Heal(); }

  // With the present options, an empty file and new counts.
  void Restart() {
    io_.reset();
    std::filesystem::remove(path_);
    calls_ = std::make_shared<FaultySystemCalls>();
    io_ = Io::Create(options_, calls_).value();
    file_ = io_->Open(path_, File::Mode::kReadWrite).value();
  }

  absl::Status Write(int64_t offset, const Buffer& from) {
    return io_->Write(file_, offset, from)->Synchronize();
  }
  absl::Status Read(int64_t offset, const Buffer& to) {
    return io_->Read(file_, offset, to)->Synchronize();
  }

  // In an empty file. It also checks that the read keeps within its memory.
  void RoundTrip(int64_t offset, int64_t bytes, int64_t skew) {
    SCOPED_TRACE(absl::StrCat(bytes, " bytes at ", offset, ", skew ", skew));
    std::filesystem::resize_file(path_, 0);
    const Buffer data = Noise(bytes, skew, 1);
    ASSERT_OK(Write(offset, data));
    ASSERT_EQ(file_->Size().value(), bytes == 0 ? 0 : offset + bytes);
    if (bytes > 0) {
      EXPECT_TRUE(ContentsOf(path_, offset) == BytesOf(data));
    }
    const Buffer around = Noise(skew + bytes + kPageBytes, 0, 2);
    const std::string expected = std::string(BytesOf(around)).replace(skew, bytes, BytesOf(data));
    ASSERT_OK(Read(offset, around.Slice(skew, bytes)));
    EXPECT_TRUE(BytesOf(around) == expected);
  }

  void AwaitFault() {
    ASSERT_TRUE(Poll([&] { return calls_->faults() > 0; }, kPatience));
  }

  TestDirectory directory_;
  const std::string path_ = directory_ / "file";
  IoOptions options_;
  std::shared_ptr<FaultySystemCalls> calls_ = std::make_shared<FaultySystemCalls>();
  std::unique_ptr<Io> io_;
  std::shared_ptr<File> file_;
};

#define SKIP_UNLESS_DIRECT() \
  if (!file_->is_direct()) GTEST_SKIP() << "the temporary directory refuses O_DIRECT"

TEST_P(IoTest, MovesAnySizeAtAnyOffsetAndAddress) {
  for (const int workers : {1, 3}) {
    options_.set_intra_op_parallelism(workers);
    Restart();
    for (const int64_t bytes : std::vector<int64_t>{0, 1, 511, 513, kBlock + 1, 9 * kBlock}) {
      for (const int64_t offset : {0, 1, 4095}) {
        for (const int64_t skew : {0, 1}) RoundTrip(offset, bytes, skew);
      }
    }
  }
}

TEST_P(IoTest, ReachesPastTwoAndFourGibibytes) {
  for (const int bit : {31, 32}) RoundTrip((int64_t{1} << bit) - kBlock - 3, 3 * kBlock, 5);
}

TEST_P(IoTest, WorksInEveryMode) {
  for (int mode = 0; mode < 8; ++mode) {
    options_.set_single_submit((mode & 1) != 0);
    options_.set_overlap_events((mode & 2) != 0);
    options_.set_queue_depth((mode & 4) != 0 ? 1 : 3);
    Restart();
    for (const int64_t skew : {0, 7}) RoundTrip(7, 9 * kBlock, skew);
  }
}

TEST_P(IoTest, NeighboursWithinAPageAreKept) {
  options_.set_intra_op_parallelism(3);
  Restart();
  constexpr int64_t kPart = 2 * kPageBytes + 100;
  constexpr int64_t kThreads = 4;
  const Buffer data = Noise(32 * kPart);
  std::vector<std::thread> threads;
  threads.reserve(kThreads);
  for (int first = 0; first < kThreads; ++first) {
    threads.emplace_back([&, first] {
      for (int64_t at = first * kPart; at < data.size(); at += kThreads * kPart) {
        EXPECT_OK(Write(at, data.Slice(at, kPart)));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_TRUE(ContentsOf(path_) == BytesOf(data));
}

TEST_P(IoTest, ConflictingRequestsKeepTheirOrder) {
  options_.set_intra_op_parallelism(2);
  Restart();
  const Buffer last = Noise(kBlock, 0, 2);
  const Buffer between = Noise(kBlock, 0, 3);
  calls_->Stall(Call::kWrite, 1);
  io_->Write(file_, 0, Noise(kBlock, 0, 1));
  AwaitFault();
  io_->Write(io_->Open(path_, File::Mode::kWrite).value(), 0, last);
  io_->Read(file_, 0, between);
  const EventPtr copied = io_->Write(file_, kBlock, between);
  absl::SleepFor(absl::Milliseconds(20));
  EXPECT_EQ(calls_->operations().size(), 1);
  calls_->Heal();
  ASSERT_OK(copied->Synchronize());
  EXPECT_TRUE(ContentsOf(path_) == absl::StrCat(BytesOf(last), BytesOf(last)));
}

TEST_P(IoTest, OtherRequestsPassAStalledOneButSyncDoesNot) {
  options_.set_intra_op_parallelism(2);
  Restart();
  calls_->Stall(Call::kWrite, 1);
  const EventPtr stalled = io_->Write(file_, 0, Noise(kBlock));
  AwaitFault();
  ASSERT_OK(Write(kBlock, Noise(kBlock)));
  const EventPtr synced = io_->Sync(file_);
  absl::SleepFor(absl::Milliseconds(20));
  EXPECT_FALSE(stalled->Reached());
  EXPECT_EQ(calls_->count(Call::kSync), 0);
  calls_->Heal();
  ASSERT_OK(synced->Synchronize());
  EXPECT_EQ(calls_->count(Call::kSync), 2);  // The file and its directory.
}

TEST_P(IoTest, TheNameOfADescriptorsFileIsSyncedToo) {
  const FileDescriptor writer(open(path_.c_str(), O_WRONLY));
  const auto file = io_->Reopen(writer.get(), File::Mode::kWrite);
  ASSERT_OK(file);
  ASSERT_OK(io_->Sync(*file)->Synchronize());
  EXPECT_EQ(calls_->count(Call::kSync), 2);
}

TEST_P(IoTest, OnlyMisalignedMemoryIsBounced) {
  SKIP_UNLESS_DIRECT();
  const Buffer aligned = Noise(3 * kBlock);
  const int64_t registrations = calls_->count(Call::kRingRegister);
  ASSERT_OK(Write(kPageBytes, aligned));
  ASSERT_OK(Read(kPageBytes, aligned));
  ASSERT_EQ(calls_->operations().size(), 6);
  for (const Operation& operation : calls_->operations()) {
    EXPECT_EQ(operation.data - aligned.data(), operation.offset - kPageBytes);
    EXPECT_NE(fcntl(operation.fd, F_GETFL) & O_DIRECT, 0);
  }
  EXPECT_EQ(calls_->count(Call::kRingRegister), registrations) << "a pool was made";

  Restart();
  ASSERT_OK(Write(0, Noise(20 * kBlock, 64)));
  ASSERT_OK(Read(0, Noise(20 * kBlock, 64)));
  std::set<char*> slots;
  for (const Operation& operation : calls_->operations()) {
    EXPECT_EQ(operation.fd, file_->fd(true));
    slots.insert(operation.data);
  }
  EXPECT_EQ(slots.size(), options_.queue_depth());
}

TEST_P(IoTest, ResumesShortTransfers) {
  for (const int64_t most : {1000, 4096}) {
    calls_->Shorten(most);
    for (const int64_t skew : {0, 3}) RoundTrip(3, 3 * kBlock, skew);
  }
}

TEST_P(IoTest, RepeatsInterruptedCalls) {
  for (const int error : {EINTR, EAGAIN}) {
    for (const Call call : {Call::kRead, Call::kWrite, Call::kRingEnter}) {
      calls_->Fail(call, 1, error, 3);
    }
    RoundTrip(0, 3 * kBlock, 0);
  }
  EXPECT_GE(calls_->faults(), 12);
}

TEST_P(IoTest, ErrorsNameTheFileTheOffsetAndTheCause) {
  options_.set_queue_depth(1);
  Restart();
  for (const int error : {ENOSPC, ENOMEM, EDQUOT, EMFILE, EROFS}) {
    calls_->Fail(Call::kWrite, 2, error);
    const absl::Status status = Write(kBlock, Noise(3 * kBlock));
    EXPECT_EQ(status.message(), absl::StrCat("cannot write 49152 bytes at offset 16384 of '", path_,
                                             "', from offset 32768 on: ", DescribeErrno(error)));
    EXPECT_TRUE(absl::IsInternal(status));
    EXPECT_EQ(ErrnoOf(status), error);
  }
  EXPECT_EQ(calls_->count(Call::kWrite), 10) << "a request went on after its failure";
  RoundTrip(0, kBlock, 0);
}

TEST_P(IoTest, ReadingPastTheEndFails) {
  ASSERT_OK(Write(0, Noise(kBlock + 10)));
  for (const int64_t skew : {0, 1}) {
    for (const int64_t bytes : {kBlock + 11, 2 * kBlock}) {
      EXPECT_THAT(Read(0, Noise(bytes, skew)), FailsWith("ends at or before byte 16394"));
    }
  }
  EXPECT_THAT(Read(9 * kBlock, Noise(kBlock)), FailsWith(path_));
}

TEST_P(IoTest, AFileSizeLimitIsAnErrorAndNoSignal) {
  rlimit before = {};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  std::vector<absl::Status> results;
  io_->TakeNotices();
  {
    const absl::Cleanup restore = [&] { setrlimit(RLIMIT_FSIZE, &before); };
    const rlimit low = {kBlock + 100, before.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &low), 0);
    results = {Write(0, Noise(2 * kBlock)), Write(3 * kBlock, Noise(1)),
               file_->Reserve(0, 2 * kBlock)};
  }
  EXPECT_THAT(results, testing::Each(FailsWith("File too large")));
  EXPECT_THAT(io_->TakeNotices(), IsEmpty());
}

// Uses every kind of call. It fails, or else all bytes are right.
absl::Status UseEverything(const IoOptions& options, std::shared_ptr<SystemCalls> calls) {
  const TestDirectory directory;
  SHARDLINE_ASSIGN_OR_RETURN(const auto io, Io::Create(options, std::move(calls)));
  SHARDLINE_ASSIGN_OR_RETURN(const auto swap, io->CreateNameless(directory / "a/b", "the swap"));
  SHARDLINE_ASSIGN_OR_RETURN(const auto named, io->Open(directory / "x", File::Mode::kWrite));
  const Buffer data = Noise(2 * kBlock, 0, 1);
  const Buffer back = Noise(2 * kBlock, 5, 2);
  io->Register(data);
  SHARDLINE_RETURN_IF_ERROR(swap->Reserve(0, 3 * kBlock));
  SHARDLINE_RETURN_IF_ERROR(io->Write(swap, 0, data)->Synchronize());
  SHARDLINE_RETURN_IF_ERROR(io->Read(swap, 0, back)->Synchronize());
  SHARDLINE_RETURN_IF_ERROR(io->Write(named, 5, back)->Synchronize());
  SHARDLINE_RETURN_IF_ERROR(io->Sync(named)->Synchronize());
  EXPECT_TRUE(ContentsOf(directory / "x", 5) == BytesOf(data));
  return swap->Discard(0, kBlock);
}

TEST_P(IoTest, AFaultInAnyCallIsReportedOrHarmless) {
  for (int kind = 0; kind <= static_cast<int>(Call::kAny); ++kind) {
    const auto call = static_cast<Call>(kind);
    const bool harmless = call == Call::kAdvise || call == Call::kRingRegister;
    const bool either = call == Call::kAllocate || call == Call::kRingEnter || call == Call::kAny;
    for (int n = 1;; ++n) {
      SCOPED_TRACE(absl::StrCat("call ", n, " of kind ", kind));
      const auto calls = std::make_shared<FaultySystemCalls>();
      calls->Fail(call, n, EIO, call == Call::kAny ? kForever : 1);
      const absl::Status status = UseEverything(options_, calls);
      if (calls->faults() == 0 || harmless) {
        ASSERT_OK(status);
      } else if (!either || !status.ok()) {
        EXPECT_THAT(status, FailsWith("Input/output error"));
      }
      if (calls->faults() > 0) continue;
      EXPECT_TRUE(n > 1 || call == Call::kUnlink || call == Call::kRename ||
                  call >= Call::kRingSetup);
      break;
    }
  }
}

TEST_P(IoTest, AFlippedBitShows) {
  const Buffer data = Noise(kBlock);
  const Buffer back = Noise(kBlock, 0, 1);
  ASSERT_OK(Write(0, data));
  calls_->FlipBit(2);
  for (const bool same : {true, false, true}) {
    ASSERT_OK(Read(0, back));
    EXPECT_EQ(BytesOf(back) == BytesOf(data), same);
  }
}

TEST_P(IoTest, AStalledRequestTimesOutAndKeepsItsMemory) {
  options_.set_timeout_s(0.1);
  options_.set_queue_depth(1);
  Restart();
  const auto released = std::make_shared<std::atomic<bool>>(false);
  calls_->Stall(Call::kWrite, 1);
  const EventPtr stalled = io_->Write(
      file_, 0,
      Noise(kBlock).OnRelease([released](const Buffer& /*memory*/) { *released = true; }));
  AwaitFault();
  EXPECT_THAT(Write(kBlock, Noise(1)), FailsWith("no progress for 100ms"));
  EXPECT_THAT(stalled->Synchronize(), FailsWith(path_));
  io_.reset();
  EXPECT_FALSE(*released);
  calls_->Heal();
  EXPECT_TRUE(Poll([&] { return released->load(); }, kPatience));
  EXPECT_EQ(calls_->count(Call::kWrite), 1);
}

TEST_P(IoTest, ProgressPutsTheDeadlineOff) {
  options_.set_timeout_s(0.5);
  options_.set_queue_depth(1);
  Restart();
  calls_->Shorten(1);  // Makes the first request last until the hook ends that.
  const EventPtr slow = io_->Write(file_, 1, Noise(2 * kMiB));
  const EventPtr behind = io_->Write(file_, 0, Noise(1));
  const absl::Time end = absl::Now() + absl::Milliseconds(700);
  const auto look = [&] {
    if (slow->Reached() || absl::Now() > end) calls_->Heal();
  };
  const WaitHook hook(look);
  EXPECT_OK(behind->Synchronize());
  EXPECT_OK(slow->Synchronize());
}

TEST_P(IoTest, AWaitHookCanCancel) {
  calls_->Stall(Call::kWrite, 1);
  const auto cancel = [&] {
    if (calls_->faults() > 0) io_->Cancel(absl::CancelledError("interrupted"));
  };
  {
    const WaitHook hook(cancel);
    EXPECT_THAT(Write(9 * kBlock, Noise(1)), FailsWith("interrupted"));
  }
  calls_->Heal();
  EXPECT_OK(Write(0, Noise(kBlock)));
}

TEST_P(IoTest, TheDestructorFinishesRequestsAndEventsHoldNothing) {
  const Buffer data = Noise(40 * kBlock, 1);
  std::atomic<bool> released = false;
  const std::weak_ptr<File> file = file_;
  const EventPtr event = io_->Write(
      std::move(file_), 0, data.OnRelease([&](const Buffer& /*memory*/) { released = true; }));
  io_.reset();
  EXPECT_TRUE(event->Reached() && released && file.expired());
  EXPECT_TRUE(ContentsOf(path_) == BytesOf(data));
}

TEST_P(IoTest, MakesNoCallWhenIdle) {
  RoundTrip(0, 3 * kBlock, 0);
  const int64_t before = calls_->count();
  absl::SleepFor(absl::Milliseconds(60));
  EXPECT_EQ(calls_->count(), before);
}

TEST_P(IoTest, SaysOnceThatDirectIsRefused) {
  SKIP_UNLESS_DIRECT();
  for (const bool at_open : {true, false}) {
    Restart();
    at_open ? calls_->RefuseOpen(O_DIRECT, EINVAL) : calls_->Fail(Call::kWrite, 1, EINVAL);
    file_ = io_->Open(path_, File::Mode::kReadWrite).value();
    RoundTrip(0, 3 * kBlock, 1);
    EXPECT_FALSE(file_->is_direct());
    EXPECT_THAT(io_->TakeNotices(), ElementsAre(HasSubstr("O_DIRECT is refused for '" + path_)));
    ASSERT_OK(io_->Open(directory_ / "other", File::Mode::kWrite));
    EXPECT_THAT(io_->TakeNotices(), IsEmpty());
  }
}

// The kernel cannot pin secret memory, just as it cannot pin what some drivers map.
TEST_P(IoTest, MovesMemoryThatDirectIoCannotReach) {
  SKIP_UNLESS_DIRECT();
  constexpr int kMemfdSecret = 447;
  const FileDescriptor secret(static_cast<int>(syscall(kMemfdSecret, 0)));
  const Buffer data = Noise(kBlock);
  Buffer memory = data;
  if (secret && ftruncate(secret.get(), kBlock) == 0) {
    memory = MapMemory(kBlock, secret.get(), 0, "a test").value();
    std::ranges::copy(BytesOf(data), memory.data());
  } else {
    calls_->Fail(Call::kWrite, 1, EFAULT);
  }
  ASSERT_OK(Write(0, memory));
  EXPECT_TRUE(ContentsOf(path_) == BytesOf(data));
  EXPECT_THAT(io_->TakeNotices(), ElementsAre(HasSubstr("Bad address")));
}

TEST_P(IoTest, NamelessFilesArePrivateAndLeaveNothing) {
  for (const bool has_tmpfile : {true, false}) {
    if (!has_tmpfile) calls_->RefuseOpen(O_TMPFILE, EOPNOTSUPP);
    const std::string where = directory_ / "new/nvme";
    file_ = io_->CreateNameless(where, "the swap file").value();
    EXPECT_EQ(file_->name(), "the swap file in '" + where + "'");
    EXPECT_TRUE(std::filesystem::is_empty(where));
    struct stat status = {};
    ASSERT_EQ(fstat(file_->fd(false), &status), 0);
    EXPECT_EQ(status.st_mode & 0777, 0600);
    EXPECT_EQ(fcntl(file_->fd(file_->is_direct()), F_GETFD), FD_CLOEXEC);
    EXPECT_OK(Write(0, Noise(kBlock + 1)));
  }
  calls_->Fail(Call::kUnlink, 1, EIO);
  EXPECT_THAT(io_->CreateNameless(directory_.path(), "it"), FailsWith("cannot remove"));
  EXPECT_THAT(io_->CreateNameless(path_ + "/below", "it"), FailsWith("Not a directory"));
}

TEST_P(IoTest, ReserveTakesSpaceAndKeepsBytes) {
  const auto stored = [&] {
    struct stat status = {};
    EXPECT_EQ(stat(path_.c_str(), &status), 0);
    return status.st_blocks * 512;
  };
  for (const bool has_fallocate : {true, false}) {
    Restart();
    if (!has_fallocate) calls_->Fail(Call::kAllocate, 1, EOPNOTSUPP, kForever);
    const Buffer data = Noise(100);
    ASSERT_OK(Write(kMiB, data));
    ASSERT_OK(file_->Reserve(0, 2 * kMiB + 1));
    EXPECT_GE(stored(), 2 * kMiB);
    EXPECT_TRUE(ContentsOf(path_) ==
                std::string(2 * kMiB + 1, '\0').replace(kMiB, 100, BytesOf(data)));
    ASSERT_OK(file_->Discard(0, kMiB));
    EXPECT_EQ(stored() < 2 * kMiB, has_fallocate);
    EXPECT_EQ(file_->Size().value(), 2 * kMiB + 1);
  }
  calls_->Fail(Call::kWrite, 1, ENOSPC);
  EXPECT_THAT(file_->Reserve(0, kMiB), FailsWith("cannot reserve 1048576 bytes at offset 0"));
}

TEST_P(IoTest, RefusesWhatIsNoFileOrRange) {
  ASSERT_EQ(mkfifo((directory_ / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(io_->Open(directory_ / "pipe", File::Mode::kRead), FailsWith("Illegal seek"));
  EXPECT_THAT(io_->Open(directory_.path(), File::Mode::kRead), FailsWith("Is a directory"));
  EXPECT_TRUE(absl::IsNotFound(io_->Open(directory_ / "none", File::Mode::kRead).status()));
  EXPECT_TRUE(absl::IsInvalidArgument(Write(-1, Noise(1))));
  EXPECT_TRUE(absl::IsInvalidArgument(Read(INT64_MAX, Noise(1))));
  const FileDescriptor reader(open(path_.c_str(), O_RDONLY));
  EXPECT_THAT(io_->Reopen(reader.get(), File::Mode::kWrite), FailsWith("Bad file descriptor"));
  options_.set_queue_depth(-1);
  EXPECT_THAT(Io::Create(options_), FailsWith("queue_depth must be 1 to 4096, not -1"));
}

INSTANTIATE_TEST_SUITE_P(All, IoTest, testing::Values(IoOptions::URING, IoOptions::THREADS),
                         [](const auto& info) { return IoOptions::Backend_Name(info.param); });

using UringTest = IoTest;

TEST_P(UringTest, ThreadsTakeOverWhereItIsRefused) {
  options_.set_intra_op_parallelism(2);
  for (const Call call : {Call::kRingSetup, Call::kRingMap, Call::kRingEnter}) {
    calls_->Heal();
    calls_->Fail(call, 1, EPERM, kForever);
    options_.set_backend(IoOptions::URING);
    EXPECT_THAT(Io::Create(options_, calls_), FailsWith("Operation not permitted"));
    options_.set_backend(IoOptions::AUTO);
    io_ = Io::Create(options_, calls_).value();
    RoundTrip(1, 3 * kBlock, 0);
    EXPECT_THAT(io_->TakeNotices(), ElementsAre(HasSubstr("a pool of threads takes its place")));
    EXPECT_THAT(io_->TakeNotices(), IsEmpty());
  }
}

TEST_P(UringTest, UsesRegisteredMemoryUntilItIsUnregistered) {
  const Buffer memory = Noise(3 * kBlock);
  bool held = true;
  io_->Register(memory.Slice(0, 2 * kBlock).OnRelease([&](const Buffer&) { held = false; }));
  if (!held) GTEST_SKIP() << "the kernel refuses to register memory";
  const auto registered = [&](int64_t start) {
    EXPECT_OK(Write(0, memory.Slice(start, kBlock)));
    EXPECT_TRUE(ContentsOf(path_) == BytesOf(memory.Slice(start, kBlock)));
    return calls_->operations().back().registered;
  };
  EXPECT_TRUE(registered(kPageBytes));
  EXPECT_FALSE(registered(kBlock + kPageBytes));
  io_->Unregister(memory);
  EXPECT_FALSE(held);
  EXPECT_FALSE(registered(0));
  calls_->Fail(Call::kRingRegister, 1, ENOMEM);
  io_->Register(memory);
  EXPECT_FALSE(registered(0));
}

// A stall in the first submission shows how many operations it was given.
TEST_P(UringTest, SubmitsInBatchesOfTheDepthOrSingly) {
  for (const bool single : {false, true}) {
    options_.set_single_submit(single);
    Restart();
    calls_->Stall(Call::kRingEnter, 1);
    const EventPtr event = io_->Write(file_, 0, Noise(9 * kBlock));
    AwaitFault();
    EXPECT_EQ(calls_->count(Call::kWrite), single ? 1 : options_.queue_depth());
    calls_->Heal();
    EXPECT_OK(event->Synchronize());
  }
}

INSTANTIATE_TEST_SUITE_P(All, UringTest, testing::Values(IoOptions::URING));

using ThreadsTest = IoTest;

TEST_P(ThreadsTest, OverlapGoesOnPastASlowOperation) {
  for (const bool overlap : {false, true}) {
    options_.set_overlap_events(overlap);
    Restart();
    calls_->Stall(Call::kWrite, 1);
    const EventPtr event = io_->Write(file_, 0, Noise(9 * kBlock));
    const int expected = overlap ? 9 : options_.queue_depth();
    EXPECT_TRUE(Poll([&] { return calls_->count(Call::kWrite) >= expected; }, kPatience));
    absl::SleepFor(absl::Milliseconds(20));
    EXPECT_EQ(calls_->count(Call::kWrite), expected);
    calls_->Heal();
    EXPECT_OK(event->Synchronize());
  }
}

INSTANTIATE_TEST_SUITE_P(All, ThreadsTest, testing::Values(IoOptions::THREADS));

}  // namespace
}  // namespace shardline
