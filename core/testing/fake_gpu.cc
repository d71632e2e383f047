#include "core/testing/fake_gpu.h"

#include <bit>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "core/base/math.h"
#include "core/cpu/cpu_stream.h"

namespace shardline {
namespace {

// The driver's functions take no object, so this double needs one list for the process.
struct Registry {
  absl::Mutex mutex;
  std::vector<FakeGpu*> gpus ABSL_GUARDED_BY(mutex);
};

Registry& TheRegistry() {
  static absl::NoDestructor<Registry> registry;
  return *registry;
}

}  // namespace

FakeGpu::FakeGpu(const Options& options) : options_(options) {
  queues_[nullptr] = {streams_++, {}, MakeQueuedStream(options.max_delay, options.seed)};
  Registry& registry = TheRegistry();
  const absl::MutexLock lock(&registry.mutex);
  ordinal_ = static_cast<int>(registry.gpus.size());
  registry.gpus.push_back(this);
}

FakeGpu::~FakeGpu() {
  queues_.clear();
  Registry& registry = TheRegistry();
  const absl::MutexLock lock(&registry.mutex);
  registry.gpus[ordinal_] = nullptr;
}

FakeGpu* FakeGpu::Find(int ordinal) {
  Registry& registry = TheRegistry();
  const absl::MutexLock lock(&registry.mutex);
  return ordinal >= 0 && ordinal < std::ssize(registry.gpus) ? registry.gpus[ordinal] : nullptr;
}

int FakeGpu::Count() {
  Registry& registry = TheRegistry();
  const absl::MutexLock lock(&registry.mutex);
  return static_cast<int>(registry.gpus.size());
}

void FakeGpu::FailCall(const std::string& function, int error, int skip) {
  const absl::MutexLock lock(&mutex_);
  failures_[{function, calls_[function] + skip}] = error;
}

void FakeGpu::Fault() {
  const absl::MutexLock lock(&mutex_);
  faulted_ = true;
}

void FakeGpu::DropWait(int skip) {
  const absl::MutexLock lock(&mutex_);
  waits_until_drop_ = skip;
}

void FakeGpu::Block(const std::string& function, bool blocked) {
  const absl::MutexLock lock(&mutex_);
  if (blocked) {
    blocked_.insert(function);
  } else {
    blocked_.erase(function);
  }
}

void FakeGpu::Stall(CUstream stream) {
  Submit(stream, {"a stuck kernel", {}, [] { absl::SleepFor(absl::InfiniteDuration()); }});
}

int FakeGpu::calls(const std::string& function) const {
  const absl::MutexLock lock(&mutex_);
  return calls_.contains(function) ? calls_.at(function) : 0;
}

int FakeGpu::host_waits() const {
  const absl::MutexLock lock(&mutex_);
  const auto host = hosts_.find(std::this_thread::get_id());
  return frees_ + (host == hosts_.end() ? 0 : host->second.waits);
}

std::vector<std::string> FakeGpu::violations() const {
  const absl::MutexLock lock(&mutex_);
  return violations_;
}

std::map<std::string, int> FakeGpu::open() const {
  const absl::MutexLock lock(&mutex_);
  return open_;
}

int FakeGpu::Enter(const std::string& function) {
  const absl::MutexLock lock(&mutex_);
  const int number = calls_[function]++;
  const auto is_free = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !blocked_.contains(function);
  };
  mutex_.Await(absl::Condition(&is_free));
  const auto failure = failures_.find({function, number});
  return failure == failures_.end() ? 0 : failure->second;
}

void FakeGpu::Count(const std::string& name, int amount) {
  const absl::MutexLock lock(&mutex_);
  calls_[name] += amount;
}

bool FakeGpu::faulted() const {
  const absl::MutexLock lock(&mutex_);
  return faulted_;
}

void FakeGpu::Violation(std::string text) {
  const absl::MutexLock lock(&mutex_);
  violations_.push_back(std::move(text));
}

void FakeGpu::Track(const std::string& kind, int change) {
  const absl::MutexLock lock(&mutex_);
  open_[kind] += change;
  if (open_[kind] == 0) open_.erase(kind);
}

void* FakeGpu::Allocate(int64_t bytes, bool pinned) {
  const absl::MutexLock lock(&mutex_);
  if (!pinned && bytes > options_.memory_bytes - allocated_) return nullptr;
  void* data = std::aligned_alloc(256, RoundUp(bytes, 256));
  std::memset(data, 0xFF, bytes);  // NaN in every format.
  allocations_[static_cast<char*>(data)] = {bytes, pinned};
  if (!pinned) allocated_ += bytes;
  ++open_["allocation"];
  return data;
}

void FakeGpu::AwaitAll() {
  std::vector<EventPtr> ends;
  {
    const absl::MutexLock lock(&mutex_);
    for (const auto& [handle, queue] : queues_) ends.push_back(queue.thread->Record());
    ++frees_;
  }
  for (const EventPtr& end : ends) end->Synchronize().IgnoreError();
}

void FakeGpu::Register(void* data, int64_t bytes) {
  Track("registration", 1);
  const absl::MutexLock lock(&mutex_);
  registered_[static_cast<char*>(data)] = bytes;
  allocations_[static_cast<char*>(data)] = {bytes, true};
}

void FakeGpu::Unregister(void* data) {
  AwaitAll();
  Track("registration", -1);
  const absl::MutexLock lock(&mutex_);
  races_.Forget(data, registered_.at(static_cast<char*>(data)));
  registered_.erase(static_cast<char*>(data));
  allocations_.erase(static_cast<char*>(data));
}

bool FakeGpu::IsRegistered(const void* data) const {
  const absl::MutexLock lock(&mutex_);
  auto after = registered_.upper_bound(static_cast<const char*>(data));
  if (after == registered_.begin()) return false;
  --after;
  return data < after->first + after->second;
}

void FakeGpu::Free(void* data) {
  AwaitAll();
  Track("allocation", -1);
  const absl::MutexLock lock(&mutex_);
  const auto [bytes, pinned] = allocations_.at(static_cast<char*>(data));
  allocations_.erase(static_cast<char*>(data));
  if (!pinned) allocated_ -= bytes;
  races_.Forget(data, bytes);
  std::free(data);
}

bool FakeGpu::Knows(const Access& access) const {
  const absl::MutexLock lock(&mutex_);
  return KnowsLocked(access);
}

bool FakeGpu::KnowsLocked(const Access& access) const {
  if (options_.host_computes || access.bytes == 0) return true;
  const auto* begin = static_cast<const char*>(access.data);
  auto after = allocations_.upper_bound(begin);
  if (after == allocations_.begin()) return false;
  --after;
  return begin + access.bytes <= after->first + after->second.first;
}

CUstream FakeGpu::CreateStream() {
  Track("stream", 1);
  const absl::MutexLock lock(&mutex_);
  auto* handle = std::bit_cast<CUstream>(handles_ += 16);
  queues_[handle] = {streams_, {}, MakeQueuedStream(options_.max_delay, options_.seed + streams_)};
  ++streams_;
  return handle;
}

void FakeGpu::DestroyStream(CUstream stream) {
  Track("stream", -1);
  std::shared_ptr<Stream> thread;  // Ends after the lock.
  const absl::MutexLock lock(&mutex_);
  thread = queues_.at(stream).thread;
  queues_.erase(stream);
}

// Work that is queued now comes after all that this thread has seen finish.
FakeGpu::Queue& FakeGpu::QueueOf(CUstream stream) {
  Queue& queue = queues_.at(stream);
  queue.clock.Merge(hosts_[std::this_thread::get_id()].clock);
  return queue;
}

void FakeGpu::Submit(CUstream stream, Work work) {
  {
    const absl::MutexLock lock(&mutex_);
    Queue& queue = QueueOf(stream);
    queue.clock.Tick(queue.index);
    for (const Access& access : work.accesses) {
      if (access.bytes == 0) continue;
      if (!KnowsLocked(access)) {
        violations_.push_back(absl::StrCat(work.name, " reaches outside every allocation"));
        return;
      }
      if (const auto rival = races_.Record(access, work.name, queue.index, queue.clock)) {
        violations_.push_back(absl::StrCat(work.name, " races with ", *rival));
      }
    }
    const bool collective = work.collective;
    if (collective && last_collective_ != nullptr) queue.thread->Wait(last_collective_);
    queue.thread->Enqueue([this, work = std::move(work)]() mutable {
      const bool locks = !work.collective && !work.accesses.empty();
      const absl::MutexLockMaybe memory(locks ? &memory_mutex : nullptr);
      work.run();
      return absl::OkStatus();
    });
    if (collective) last_collective_ = queue.thread->Record();
  }
  if (stream == nullptr && options_.host_computes) Await(stream);
}

void FakeGpu::Announce(CUstream stream) {
  const absl::MutexLock lock(&mutex_);
  QueueOf(stream);
}

VectorClock FakeGpu::Await(CUstream stream) {
  Mark end;
  {
    const absl::MutexLock lock(&mutex_);
    const Queue& queue = QueueOf(stream);
    end = {queue.thread->Record(), queue.clock, {}};
  }
  end.reached->Synchronize().IgnoreError();
  return end.clock;
}

void FakeGpu::Synchronize(CUstream stream) {
  const VectorClock seen = Await(stream);
  const absl::MutexLock lock(&mutex_);
  Host& host = hosts_[std::this_thread::get_id()];
  host.clock.Merge(seen);
  ++host.waits;
}

CUevent FakeGpu::CreateEvent() {
  Track("event", 1);
  const absl::MutexLock lock(&mutex_);
  auto* handle = std::bit_cast<CUevent>(handles_ += 16);
  marks_[handle] = {};
  return handle;
}

void FakeGpu::DestroyEvent(CUevent event) {
  Track("event", -1);
  const absl::MutexLock lock(&mutex_);
  if (marks_.erase(event) == 0) violations_.emplace_back("an event is destroyed twice");
}

void FakeGpu::Record(CUevent event, CUstream stream) {
  const absl::MutexLock lock(&mutex_);
  const Queue& queue = QueueOf(stream);
  marks_.at(event) = {queue.thread->Record(), queue.clock, {}};
}

void FakeGpu::Wait(CUstream stream, CUevent event) {
  {
    const absl::MutexLock lock(&mutex_);
    const Mark& mark = marks_.at(event);
    if (waits_until_drop_-- == 0) return;
    if (mark.reached == nullptr) return;  // CUDA counts an event that was never recorded as done.
    Queue& queue = QueueOf(stream);
    queue.clock.Merge(mark.clock);
    queue.thread->Wait(mark.reached);
  }
  if (stream == nullptr && options_.host_computes) Await(stream);
}

bool FakeGpu::Reached(CUevent event) {
  const absl::MutexLock lock(&mutex_);
  Mark& mark = marks_.at(event);
  Host& host = hosts_[std::this_thread::get_id()];
  if (mark.askers.insert(std::this_thread::get_id()).second) ++host.waits;
  if (mark.reached != nullptr && !mark.reached->Reached()) return false;
  host.clock.Merge(mark.clock);
  return true;
}

}  // namespace shardline
