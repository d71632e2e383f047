#include "tests/simulated_streams.h"

#include <memory>
#include <span>
#include <string>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/synchronization/notification.h"
#include "core/testing/fake_gpu.h"

namespace {

shardline::FakeGpu& Newest() { return *shardline::FakeGpu::Find(shardline::FakeGpu::Count() - 1); }

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void* SimulatedStream() { return Newest().CreateStream(); }

void SimulateWork(void* stream, const char* name, const SimulatedAccess* accesses, size_t count) {
  const auto turn = std::make_shared<absl::Notification>();
  shardline::FakeGpu::Work work = {.name = name, .run = [turn] { turn->Notify(); }};
  for (const SimulatedAccess& access : std::span(accesses, count)) {
    work.accesses.push_back({access.data, access.bytes, access.writes});
  }
  Newest().Submit(static_cast<CUstream>(stream), std::move(work));
  turn->WaitForNotification();
}

void SimulateSynchronize(void* stream) { Newest().Synchronize(static_cast<CUstream>(stream)); }

void* SimulatedEvent() { return Newest().CreateEvent(); }

void SimulateDestroyEvent(void* event) { Newest().DestroyEvent(static_cast<CUevent>(event)); }

void SimulateRecord(void* event, void* stream) {
  Newest().Record(static_cast<CUevent>(event), static_cast<CUstream>(stream));
}

void SimulateWait(void* stream, void* event) {
  Newest().Wait(static_cast<CUstream>(stream), static_cast<CUevent>(event));
}

bool SimulatedReached(void* event) { return Newest().Reached(static_cast<CUevent>(event)); }

// These two are for Python.

const char* SimulatedCudaViolations() {
  thread_local std::string text;
  text = absl::StrJoin(Newest().violations(), "\n");
  return text.c_str();
}

int SimulatedCudaHostWaits() { return Newest().host_waits(); }

}  // extern "C"
#pragma GCC visibility pop
