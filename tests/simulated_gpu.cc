// With the fake APIs, a library that stands in for NVIDIA's driver and for NCCL. See gpus.py.

#include <cstdint>
#include <cstdlib>
#include <string>

#include "absl/strings/str_join.h"
#include "core/testing/fake_gpu.h"

#pragma GCC visibility push(default)
extern "C" {

// Gives the process its GPU 0, for good.
void SimulateGpu(uint64_t seed, bool maps_peers) {
  new shardline::FakeGpu({.seed = seed, .maps_peers = maps_peers, .host_computes = true});
}

// For a program that cannot make that call.
__attribute__((constructor(65535))) static void SimulateIfAsked() {
  if (std::getenv("SHARDLINE_SIMULATE_GPU") != nullptr) SimulateGpu(0, false);  // NOLINT
}

const char* SimulatedViolations() {
  thread_local std::string text;
  text = absl::StrJoin(shardline::FakeGpu::Find(0)->violations(), "\n");
  return text.c_str();
}

int SimulatedCalls(const char* function) { return shardline::FakeGpu::Find(0)->calls(function); }

// Queues a kernel that never ends, on a stream of its own.
void SimulateStall() {
  shardline::FakeGpu& gpu = *shardline::FakeGpu::Find(0);
  gpu.Stall(gpu.CreateStream());
}

void SimulateFailure(const char* function) { shardline::FakeGpu::Find(0)->FailCall(function, 1); }

int SimulatedHostWaits() { return shardline::FakeGpu::Find(0)->host_waits(); }

}  // extern "C"
#pragma GCC visibility pop
