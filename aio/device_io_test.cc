#include "aio/device_io.h"

#include <atomic>
#include <cerrno>
#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "aio/cufile.h"
#include "aio/fake_cufile.h"
#include "aio/faulty_system_calls.h"
#include "aio/pinned_memory.h"
#include "aio/test_files.h"
#include "core/base/poll.h"
#include "core/base/status_macros.h"
#include "core/testing/test_device.h"

namespace shardline {
namespace {

using Call = FaultySystemCalls::Call;

constexpr int64_t kSlot = 4 * kPageBytes;
constexpr int64_t kMany = 20 * kSlot;  // More than the pool holds.

class DeviceIoTest : public testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override {
    auto created = TestDevice::Create(GetParam());
    if (!created.ok()) GTEST_SKIP() << created.status().message();
    test_ = *std::move(created);
    IoOptions options;
    options.set_block_size(kPageBytes);
    options.set_intra_op_parallelism(2);
    options.set_timeout_s(20);
    io_ = Io::Create(options, calls_).value();
    file_ = io_->Open(path_, File::Mode::kReadWrite).value();
    device_io_ = DeviceIo::Create(*io_, test_->device()).value();
  }

  Buffer Upload(const Buffer& data) {
    return held_.emplace_back(
        test_->Upload(std::vector<char>(data.data(), data.data() + data.size())));
  }
  // The simulated GPU sees no order between host threads, and would report a race for a copy here,
  // or for memory that is reused. Looking straight at it also shows a copy that is still to come.
  std::string Download(const Buffer& memory) {
    if (GetParam() != DeviceKind::kGpu) return std::string(BytesOf(memory));
    const std::vector<char> bytes = test_->Download<char>(memory);
    return {bytes.begin(), bytes.end()};
  }

  // The write must wait for an upload that is held up, and the read for the write.
  void RoundTrip(int64_t offset, int64_t bytes) {
    SCOPED_TRACE(absl::StrCat(bytes, " bytes at ", offset));
    std::filesystem::resize_file(path_, 0);
    const Buffer data = Noise(bytes, 0, ++seed_);
    const Buffer back = Upload(Noise(bytes + 2));
    test_->compute().Enqueue([] {
      absl::SleepFor(absl::Milliseconds(2));
      return absl::OkStatus();
    });
    const Buffer sent = Upload(data);
    const EventPtr written = device_io_->Write(file_, offset, sent);
    ASSERT_OK(device_io_->Read(file_, offset, back.Slice(1, bytes))->Synchronize());
    ASSERT_OK(written->Synchronize());
    EXPECT_TRUE(ContentsOf(path_, offset) == BytesOf(data));
    EXPECT_TRUE(Download(back) ==
                std::string(BytesOf(Noise(bytes + 2))).replace(1, bytes, BytesOf(data)));
  }
  void RoundTrips() {
    for (const int64_t bytes : std::vector<int64_t>{1, 513, kSlot + 1, kMany}) {
      for (const int64_t offset : {0, 4095}) RoundTrip(offset, bytes);
    }
  }

  TestDirectory directory_;
  const std::string path_ = directory_ / "file";
  const std::shared_ptr<FaultySystemCalls> calls_ = std::make_shared<FaultySystemCalls>();
  std::unique_ptr<TestDevice> test_;
  std::vector<Buffer> held_;
  std::shared_ptr<Io> io_;
  std::shared_ptr<File> file_;
  std::unique_ptr<CuFile> cufile_;
  std::unique_ptr<DeviceIo> device_io_;
  int seed_ = 0;
};

TEST_P(DeviceIoTest, MovesAnySizeAtAnyOffsetThroughOnePool) {
  RoundTrips();
  std::set<char*> places;
  for (const Operation& operation : calls_->operations()) places.insert(operation.data);
  EXPECT_LT(*places.rbegin() - *places.begin(), 8 * kSlot);
}

TEST_P(DeviceIoTest, LaterChunksGoOnWhileOneIsOnTheDisk) {
  const Buffer memory = Upload(Noise(4 * kSlot));
  calls_->Stall(Call::kWrite, 1);
  const EventPtr event = device_io_->Write(file_, 0, memory);
  const EventPtr synced = device_io_->Sync(file_);
  EXPECT_TRUE(Poll([&] { return calls_->count(Call::kWrite) > 4; }, absl::Seconds(20)));
  EXPECT_FALSE(event->Reached());
  EXPECT_EQ(calls_->count(Call::kSync), 0);
  calls_->Heal();
  EXPECT_OK(synced->Synchronize());
  EXPECT_OK(event->Synchronize());
  EXPECT_EQ(calls_->count(Call::kSync), 2);
}

TEST_P(DeviceIoTest, ADiskErrorFailsOnlyItsRequest) {
  const Buffer memory = Upload(Noise(kMany));
  calls_->Fail(Call::kWrite, 6, ENOSPC);
  EXPECT_THAT(device_io_->Write(file_, 0, memory)->Synchronize(), FailsWith("No space left"));
  EXPECT_THAT(device_io_->Read(file_, kMany, memory)->Synchronize(), FailsWith(path_));
  RoundTrip(0, kMany);
}

TEST_P(DeviceIoTest, PinnedBuffersAreAlignedAndFreedWithTheirLastUser) {
  const int64_t before = calls_->count(Call::kRingRegister);
  Buffer memory = AllocateRegistered(io_, &test_->device(), kSlot + 1, "a test").value();
  const int64_t registrations = calls_->count(Call::kRingRegister) - before;
  EXPECT_TRUE(IsPageAligned(memory.data()));
  EXPECT_EQ(memory.size(), kSlot + 1);
  if (GetParam() == DeviceKind::kSimulated) {
    EXPECT_TRUE(test_->gpu().Knows({memory.data(), memory.size(), true}));
  }
  std::ranges::fill_n(memory.data(), memory.size(), 'x');
  ASSERT_OK(io_->Write(file_, 0, std::move(memory))->Synchronize());
  EXPECT_EQ(ContentsOf(path_), std::string(kSlot + 1, 'x'));
  if (calls_->operations().back().registered) {
    EXPECT_EQ(calls_->count(Call::kRingRegister) - before, 2 * registrations);
  }
  EXPECT_THAT(AllocateRegistered(io_, &test_->device(), -1, "this"),
              FailsWith("this cannot have -1"));
}

INSTANTIATE_TEST_SUITE_P(All, DeviceIoTest,
                         testing::Values(DeviceKind::kQueuedCpu, DeviceKind::kSimulated,
                                         DeviceKind::kGpu),
                         [](const auto& info) { return NameOf(info.param); });

class CuFileTest : public DeviceIoTest {
 protected:
  void SetUp() override {
    DeviceIoTest::SetUp();
    if (IsSkipped()) return;
    if (!file_->is_direct()) GTEST_SKIP() << "the temporary directory refuses O_DIRECT";
    const auto api = GetParam() == DeviceKind::kGpu ? LoadCuFileApi() : FakeCuFileApi();
    if (!api.ok()) GTEST_SKIP() << api.status().message();
    const absl::Status status = Use(*api);
    if (GetParam() == DeviceKind::kGpu && absl::IsUnavailable(status)) GTEST_SKIP() << status;
    ASSERT_OK(status);
  }

  absl::Status Use(const CuFileApi& api) {
    device_io_.reset();
    SHARDLINE_ASSIGN_OR_RETURN(cufile_, CuFile::Open(api, test_->cuda().context()));
    device_io_ = DeviceIo::Create(*io_, test_->device(), cufile_.get()).value();
    return absl::OkStatus();
  }
};

TEST_P(CuFileTest, MovesWholePagesAndLeavesTheEndsToThePool) {
  RoundTrips();
  EXPECT_THAT(device_io_->TakeNotices(), testing::IsEmpty());
  for (const Operation& operation : calls_->operations()) EXPECT_LT(operation.bytes, kPageBytes);
}

TEST_P(CuFileTest, ReadsIntoMemoryThatItHasJustWritten) {
  const Buffer data = Noise(kMany);
  const Buffer memory = Upload(data);
  ASSERT_OK(device_io_->Write(file_, 0, memory)->Synchronize());
  ASSERT_OK(device_io_->Read(file_, 0, memory)->Synchronize());
  ASSERT_OK(device_io_->Write(file_, kMany, memory)->Synchronize());
  EXPECT_TRUE(ContentsOf(path_) == std::string(BytesOf(data)).append(BytesOf(data)));
}

TEST_P(CuFileTest, UsesSlicesOfRegisteredMemory) {
  const Buffer data = Noise(3 * kSlot);
  const Buffer memory = Upload(data);
  ASSERT_OK(cufile_->Register(memory));
  ASSERT_OK(cufile_->Register(memory));
  ASSERT_OK(device_io_->Write(file_, 0, memory.Slice(kSlot, kSlot))->Synchronize());
  EXPECT_TRUE(ContentsOf(path_) == BytesOf(data.Slice(kSlot, kSlot)));
  if (GetParam() == DeviceKind::kSimulated) {
    EXPECT_EQ(test_->gpu().calls("cuFile on registered memory"), 2);  // The first comes up short.
  }
  EXPECT_TRUE(cufile_->Unregister(memory.data()).value());
  EXPECT_FALSE(cufile_->Unregister(memory.data()).value());
  ASSERT_OK(cufile_->Register(memory));  // For the destructor.
}

TEST_P(CuFileTest, SharesMemoryAndFilesWithOtherUsersInTheProcess) {
  const std::unique_ptr<CuFile> other = std::move(cufile_);
  ASSERT_OK(Use(GetParam() == DeviceKind::kGpu ? *LoadCuFileApi() : FakeCuFileApi()));
  const Buffer data = Noise(kSlot);
  const Buffer memory = Upload(data);
  const absl::StatusOr<CuFile::Handle> handle = other->Take(*file_);
  ASSERT_OK(handle);
  ASSERT_OK(other->Register(memory));
  ASSERT_OK(cufile_->Register(memory));
  ASSERT_OK(device_io_->Write(file_, 0, memory)->Synchronize());
  EXPECT_TRUE(ContentsOf(path_) == BytesOf(data));
  EXPECT_THAT(device_io_->TakeNotices(), testing::IsEmpty());
  EXPECT_FALSE(cufile_->Unregister(memory.data()).value());
  EXPECT_TRUE(other->Unregister(memory.data()).value());
}

TEST_P(CuFileTest, MovesMemoryOfWhichOnlyTheStartIsRegistered) {
  const Buffer data = Noise(3 * kSlot);
  const Buffer memory = Upload(data);
  ASSERT_OK(cufile_->Register(memory.Slice(0, kPageBytes)));
  ASSERT_OK(device_io_->Write(file_, 0, memory)->Synchronize());
  EXPECT_TRUE(ContentsOf(path_) == BytesOf(data));
}

// Its cases on a real GPU are run by name, since cuFile and a file system for it may be missing.
INSTANTIATE_TEST_SUITE_P(All, CuFileTest, testing::Values(DeviceKind::kSimulated, DeviceKind::kGpu),
                         [](const auto& info) {
                           return info.param == DeviceKind::kGpu ? "RealCuFile" : "Simulated";
                         });

using FailingGpuTest = CuFileTest;

TEST_P(FailingGpuTest, ARefusedFileGoesThroughThePoolWithOneNotice) {
  for (const int skip : {0, 1}) test_->gpu().FailCall("cuFileHandleRegister", 5008, skip);
  RoundTrip(0, kMany);
  EXPECT_EQ(test_->gpu().calls("cuFileHandleRegister"), 2);
  EXPECT_THAT(device_io_->TakeNotices(), testing::ElementsAre(testing::HasSubstr("error 5008")));
}

TEST_P(FailingGpuTest, WhatCuFileGivesUpHalfwayGoesThroughThePool) {
  test_->gpu().FailCall("cuFileWrite", 5030, 7);
  test_->gpu().FailCall("cuFileRead", 5016, 7);
  RoundTrip(1, kMany);
  EXPECT_THAT(device_io_->TakeNotices(), testing::ElementsAre(testing::HasSubstr("error 5030")));
}

TEST_P(FailingGpuTest, CuFileIsNotUsedIfItHasOnlyItsCompatibilityMode) {
  static CuFileApi::Properties reported;
  CuFileApi api = FakeCuFileApi();
  api.cuFileDriverGetProperties = [](CuFileApi::Properties* properties) {
    *properties = reported;
    return CuFileApi::Result{};
  };
  const auto use = [&](const CuFileApi::Properties& properties) {
    reported = properties;
    return Use(api);
  };
  EXPECT_THAT(use({}), FailsWith("compatibility mode"));
  EXPECT_THAT(use({.major_version = 2}), FailsWith("compatibility mode"));  // No disk's driver.
  EXPECT_OK(use({.major_version = 2, .storage = 1}));
  EXPECT_OK(use({.storage = 1U << 11}));
  EXPECT_OK(use({.features = 1U << 4}));
}

TEST_P(FailingGpuTest, ARequestHasOneHandleAndItsPiecesMoveSideBySide) {
  static std::atomic<int> begun;
  begun = 0;
  CuFileApi api = FakeCuFileApi();
  api.cuFileWrite = [](void* handle, const void* base, size_t bytes, off_t offset, off_t within) {
    ++begun;
    EXPECT_TRUE(Poll([] { return begun >= 4; }, absl::Seconds(10)));
    return FakeCuFileApi().cuFileWrite(handle, base, bytes, offset, within);
  };
  ASSERT_OK(Use(api));
  RoundTrip(0, 3 * kMany);
  EXPECT_EQ(test_->gpu().calls("cuFileHandleRegister"), 2);
}

TEST_P(FailingGpuTest, ErrorsOfCuFileAreNamed) {
  const Buffer memory = Upload(Noise(kSlot));
  test_->gpu().FailCall("cuFileWrite", ENOSPC, 1);
  EXPECT_THAT(device_io_->Write(file_, 0, memory)->Synchronize(),
              FailsWith("at offset 12288 of '" + path_ + "': No space left"));
  EXPECT_THAT(device_io_->Read(file_, kMany, memory)->Synchronize(), FailsWith("the file ends"));
  test_->gpu().FailCall("cuFileBufRegister", 5036);
  EXPECT_THAT(cufile_->Register(memory), FailsWith("error 5036 (no more of the GPU's memory"));
  test_->gpu().FailCall("cuFileDriverOpen", 5001);
  EXPECT_THAT(CuFile::Open(FakeCuFileApi(), test_->cuda().context()), FailsWith("error 5001"));
  EXPECT_THAT(LoadCuFileApi("libnone.so"), FailsWith("libnone.so"));
}

TEST_P(FailingGpuTest, AFailedCopyWritesNothing) {
  const Buffer memory = Upload(Noise(100));
  test_->gpu().FailCall("cuMemcpyAsync", CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_THAT(device_io_->Write(file_, 0, memory)->Synchronize(), FailsWith("copy memory"));
  EXPECT_EQ(calls_->count(Call::kWrite), 0);
}

INSTANTIATE_TEST_SUITE_P(All, FailingGpuTest, testing::Values(DeviceKind::kSimulated));

}  // namespace
}  // namespace shardline
