#include "zero/optimizer/host_update.h"

#include <algorithm>
#include <utility>

#include "absl/memory/memory.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "core/device/joint_event.h"

namespace shardline {

// What one turn of the pipeline does.
struct HostUpdate::Chunk {
  struct Copy {
    char* device;
    char* host;
    int64_t bytes;
  };

  struct Traffic {
    std::vector<SwapFile::Transfer> weights;
    std::vector<SwapFile::Transfer> state;
    std::vector<Copy> copies;

    void Add(Array array, const Location& stored, const Buffer& memory) {
      if (stored.tier != Tier::DISK)
        return copies.push_back({stored.data, memory.data(), stored.bytes});
      (array == kWeight ? weights : state)
          .push_back({stored.region, stored.begin, stored.bytes, memory});
    }
  };

  Buffer room;
  int64_t elements = 0;
  Traffic in;
  Traffic out;
  std::vector<UpdateJob> jobs;
  // The kernel counts a step for each job, and a parameter may take many. So each has a copy.
  std::vector<int64_t> steps;
  StepState state;
  EventPtr downloaded;  // Null if nothing comes from the device.
};

UpdateJob HostUpdate::Job::At(const Addresses& data, int64_t begin, int64_t elements) const {
  const auto typed = [&](Array array) { return Elements{data[array], dtypes[array]}; };
  UpdateJob job = {.hyper = hyper,
                   .gradient = typed(kGradient),
                   .weight = typed(kWeight),
                   .master = reinterpret_cast<float*>(data[kMaster]),
                   .first_moment = typed(kFirstMoment),
                   .second_moment = typed(kSecondMoment),
                   .count = elements};
  job.first = first + begin;
  return job;
}

// That depends on which arrays exist, and those on disk have no address.
bool HostUpdate::Job::counts_steps() const {
  float anywhere = 0;
  Addresses data;
  std::ranges::transform(arrays, data.begin(), [&](const Location& array) {
    return array ? reinterpret_cast<char*>(&anywhere) : nullptr;
  });
  return At(data, 0, count).counts_steps();
}

absl::StatusOr<std::unique_ptr<HostUpdate>> HostUpdate::Create(const Context& context) {
  auto update = absl::WrapUnique(new HostUpdate(context));
  SHARDLINE_ASSIGN_OR_RETURN(
      update->memory_, context.tiers.AllocateChunks(context.tiers.state(), Sizes::kUpdateChunks));
  if (!context.device.is_host()) {
    SHARDLINE_ASSIGN_OR_RETURN(update->downloads_, context.device.CreateStream());
    SHARDLINE_ASSIGN_OR_RETURN(update->uploads_, context.device.CreateStream());
  }
  for (std::unique_ptr<Stream>* stream : {&update->reads_, &update->updates_, &update->writes_}) {
    SHARDLINE_ASSIGN_OR_RETURN(*stream, context.tiers.CreateHostStream());
  }
  return update;
}

bool HostUpdate::IsStaged(const Location& array) const {
  return array &&
         (array.tier == Tier::DISK || (array.tier == Tier::DEVICE && !context_.device.is_host()));
}

int64_t HostUpdate::Fill(Chunk& chunk, const Job& job, int64_t begin) const {
  const auto staged_bytes = [&](int64_t elements) {
    int64_t bytes = 0;
    for (int array = 0; array < kArrays; ++array) {
      if (!IsStaged(job.arrays[array])) continue;
      bytes += RoundUp(BytesOf(job.dtypes[array], elements), kPageBytes);
    }
    return bytes;
  };
  int64_t count = job.count - begin;
  // Also where little is staged, a chunk ends soon enough for the forward pass to follow.
  const int64_t most = context_.sizes.chunk_bytes / 2 - chunk.elements;
  if (staged_bytes(count) > chunk.room.size() || count > most) {
    // A job is cut between the checksums' blocks of all its arrays. No plain one is narrower than
    // the weight.
    const bool coded_on_disk =
        std::ranges::any_of(std::array{kFirstMoment, kSecondMoment}, [&](Array array) {
          return IsCoded(job.dtypes[array]) && job.arrays[array].tier == Tier::DISK;
        });
    const int64_t unit = coded_on_disk ? Sizes::kCodedBlockElements
                                       : context_.sizes.block_bytes() / SizeOf(job.dtypes[kWeight]);
    const int64_t unit_bytes = staged_bytes(unit);
    const int64_t fitting = unit_bytes == 0 ? most : chunk.room.size() / unit_bytes * unit;
    count = std::min({count, most, fitting}) / unit * unit;
    if (count == 0) return 0;
  }

  Addresses data = {};
  for (int array = 0; array < kArrays; ++array) {
    const DType dtype = job.dtypes[array];
    const Location stored = job.arrays[array].Slice(BytesOf(dtype, begin), BytesOf(dtype, count));
    data[array] = stored.data;
    if (!IsStaged(stored)) continue;
    const int64_t pages = RoundUp(stored.bytes, kPageBytes);
    const Buffer memory = chunk.room.Slice(0, pages);
    chunk.room = chunk.room.Slice(pages, chunk.room.size() - pages);
    data[array] = memory.data();
    chunk.in.Add(static_cast<Array>(array), stored, memory);
    if (array != kGradient) chunk.out.Add(static_cast<Array>(array), stored, memory);
  }
  chunk.jobs.push_back(job.At(data, begin, count));
  chunk.steps.push_back(job.steps);
  chunk.elements += count;
  return count;
}

// Cuts the jobs into chunks. A job ends with the chunk that has its last element. All later stages
// follow a chunk's read, so holding back the reads and the device's copies holds back everything.
std::vector<EventPtr> HostUpdate::Start(std::span<const Job> jobs, const StepState& state,
                                        EventPtr start) {
  if (downloads_ != nullptr) {
    downloads_->Wait(start);
    uploads_->Wait(start);
  }
  reads_->Wait(std::move(start));
  std::vector<EventPtr> ends;
  const auto empty_chunk = [&] { return Chunk{.room = memory_[next_]}; };
  Chunk chunk = empty_chunk();
  for (size_t i = 0; i < jobs.size(); ++i) {
    for (int64_t begin = 0; begin < jobs[i].count;) {
      begin += Fill(chunk, jobs[i], begin);
      if (begin == jobs[i].count) break;
      ends.resize(i, Launch(std::move(chunk), state));
      chunk = empty_chunk();
    }
  }
  ends.resize(jobs.size(), Launch(std::move(chunk), state));
  return ends;
}

// Queues one chunk on the three threads:
// 1. `reads_` waits until the last chunk in the same memory has been written out, and then fills
//    it. It blocks on the copies from the device, because the host's kernel reads their result.
// 2. `updates_` waits for that read, and runs the kernel.
// 3. `writes_` waits for the kernel, writes to the disk, and only queues the copies to the device.
//    So the chunk's event has two parts, the thread's and the device's, and is reached when both
//    are.
// The two directions have a stream each, so that a later chunk comes down while this one goes up.
EventPtr HostUpdate::Launch(Chunk filled, const StepState& state) {
  const auto chunk = std::make_shared<Chunk>(std::move(filled));
  chunk->state = state;
  for (size_t i = 0; i < chunk->jobs.size(); ++i) chunk->jobs[i].steps = &chunk->steps[i];

  const auto queue = [&](Stream& thread, const char* stage, absl::FunctionRef<void()> work) {
    const Ranges::Range range =
        context_.ranges.OnThread(thread, stage, [&] { return std::string(stage); });
    work();
  };

  EventPtr& free = free_[std::exchange(next_, (next_ + 1) % free_.size())];
  if (free != nullptr) reads_->Wait(free);
  queue(*reads_, "offload_read", [&] { reads_->Enqueue([this, chunk] { return Read(*chunk); }); });

  updates_->WaitFor(*reads_);
  queue(*updates_, "offload_update", [&] {
    context_.tiers.host().kernels().Update(*updates_, std::move(chunk->jobs), &chunk->state);
  });
  updates_->Enqueue([chunk] { return absl::OkStatus(); });  // Alive even if a write has failed.

  const auto written = std::make_shared<JointEvent>();
  writes_->WaitFor(*updates_);
  queue(*writes_, "offload_write", [&] {
    writes_->Enqueue([this, chunk, written] { return Write(*chunk, written->device); });
  });
  written->host = writes_->Record();
  return free = written;
}

absl::Status HostUpdate::Read(Chunk& chunk) const {
  if (cancelled_) return absl::CancelledError("the update was abandoned");
  const auto& [weights, state, copies] = chunk.in;
  for (const auto& [device, host, bytes] : copies) {
    context_.kernels.Copy(*downloads_, device, host, bytes);
  }
  if (!copies.empty()) chunk.downloaded = downloads_->Record();
  absl::Status status;
  if (!state.empty()) status = context_.tiers.state().disk->Read(state);
  if (!weights.empty()) status.Update(context_.tiers.weights().disk->Read(weights));
  if (chunk.downloaded != nullptr) status.Update(chunk.downloaded->Synchronize());
  return status;
}

absl::Status HostUpdate::Write(const Chunk& chunk, EventPtr& copied) const {
  const auto& [weights, state, copies] = chunk.out;
  // The host has seen this event already, but on another thread.
  if (chunk.downloaded != nullptr) uploads_->Wait(chunk.downloaded);
  for (const auto& [device, host, bytes] : copies) {
    context_.kernels.Copy(*uploads_, host, device, bytes);
  }
  // Even with no copy of its own, since whoever waits for this chunk counts on the earlier ones.
  if (uploads_ != nullptr) copied = uploads_->Record();
  if (!weights.empty()) SHARDLINE_RETURN_IF_ERROR(context_.tiers.weights().disk->Write(weights));
  return state.empty() ? absl::OkStatus() : context_.tiers.state().disk->Write(state);
}

}  // namespace shardline
