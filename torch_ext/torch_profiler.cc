#include "torch_ext/torch_profiler.h"

#include <dlfcn.h>
#include <pthread.h>

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/blocking_counter.h"
#include "core/cpu/cpu_stream.h"

namespace shardline {
namespace {

// Null if torch has none of that name. A C++ name spells out the types of the arguments.
template <typename Signature>
Signature* TorchFunction(const char* name) {
  static void* const kLibrary = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
  return reinterpret_cast<Signature*>(dlsym(kLibrary == nullptr ? RTLD_DEFAULT : kLibrary, name));
}

struct ProfilerApi {
  static constexpr int kKineto = 2;         // ActiveProfilerType::KINETO.
  static constexpr uint8_t kFunction = 0;   // RecordScope::FUNCTION.
  using DebugInfo = std::shared_ptr<void>;  // c10::ThreadLocalDebugInfo, which has the profiler.
  using Start = int32_t(const char* name, void* keywords, void* inputs, uint64_t count,
                        void** range);
  using Report = void(int64_t begin_us, int64_t end_us, int64_t debug_handle, uint8_t scope,
                      const std::string& name, const std::string& backend);

  Start* start = TorchFunction<Start>("aoti_record_function_start");
  int32_t (*end)(void*) = TorchFunction<int32_t(void*)>("aoti_record_function_end");
  bool (*has_callbacks)() = TorchFunction<bool()>("_ZN2at12hasCallbacksEv");

  int (*type)() = TorchFunction<int()>("_ZN5torch8profiler4impl12profilerTypeEv");
  DebugInfo (*get_info)() = TorchFunction<DebugInfo()>("_ZN3c1020ThreadLocalDebugInfo7currentEv");
  void (*set_info)(DebugInfo) = TorchFunction<void(DebugInfo)>(
      "_ZN3c1020ThreadLocalDebugInfo22_forceCurrentDebugInfoESt10shared_ptrIS0_E");
  Report* report = TorchFunction<Report>(
      "_ZN5torch8autograd8profiler40reportBackendEventToActiveKinetoProfilerElllN2at11RecordScope"
      "ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESB_");
};

class TorchProfiler final : public Profiler {
 public:
  explicit TorchProfiler(const ProfilerApi& api) : api_(api) {}

  bool active() const override { return api_.has_callbacks == nullptr || api_.has_callbacks(); }

  absl::AnyInvocable<void()> Open(const std::string& name) override {
    void* range = nullptr;
    if (api_.start(name.c_str(), nullptr, nullptr, 0, &range) != 0) return nullptr;
    return [end = api_.end, range] { end(range); };
  }

  std::shared_ptr<void> recording() const override {
    const bool complete = api_.type != nullptr && api_.get_info != nullptr &&
                          api_.set_info != nullptr && api_.report != nullptr;
    return complete && api_.type() == ProfilerApi::kKineto ? api_.get_info() : nullptr;
  }

  // torch files an event under the thread that reports it, and takes events that overlap there for
  // nested calls. So each lane has a thread, which borrows the caller's profiler while that waits.
  void Add(std::vector<Span> spans) override {
    std::map<std::string, std::vector<Span>> by_lane;
    for (Span& span : spans) by_lane[span.lane].push_back(std::move(span));
    const ProfilerApi::DebugInfo info = api_.get_info();
    absl::BlockingCounter left(static_cast<int>(by_lane.size()));
    for (const auto& entry : by_lane) {
      ThreadOf(entry.first).Enqueue([&] {
        api_.set_info(info);
        for (const Span& span : entry.second) {
          api_.report(absl::ToUnixMicros(span.begin), absl::ToUnixMicros(span.end), -1,
                      ProfilerApi::kFunction, span.name, "shardline");
        }
        api_.set_info(nullptr);
        left.DecrementCount();
        return absl::OkStatus();
      });
    }
    left.Wait();
  }

 private:
  Stream& ThreadOf(const std::string& lane) {
    std::unique_ptr<Stream>& thread = threads_[lane];
    if (thread == nullptr) {
      thread = MakeQueuedStream();
      thread->Enqueue([name = lane.substr(0, 15)] {  // The trace shows it.
        pthread_setname_np(pthread_self(), name.c_str());
        return absl::OkStatus();
      });
    }
    return *thread;
  }

  const ProfilerApi api_;
  std::map<std::string, std::unique_ptr<Stream>> threads_;
};

}  // namespace

std::unique_ptr<Profiler> MakeTorchProfiler() {
  const ProfilerApi api;
  if (api.start == nullptr || api.end == nullptr) return nullptr;
  return std::make_unique<TorchProfiler>(api);
}

}  // namespace shardline
