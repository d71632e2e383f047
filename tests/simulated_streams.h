#ifndef SHARDLINE_TESTS_SIMULATED_STREAMS_H_
#define SHARDLINE_TESTS_SIMULATED_STREAMS_H_

#include <cstddef>
#include <cstdint>

// The streams of the process's newest simulated GPU, for simulated_cuda.cc. That has torch's C++
// library and the simulator has another, so only plain values pass. Null is the default stream.

#pragma GCC visibility push(default)
extern "C" {

struct SimulatedAccess {
  const void* data;
  int64_t bytes;
  bool writes;
};

void* SimulatedStream();
// Queues work with these accesses, and returns when its turn has come. The caller then does it.
// That wait orders nothing for the race detector, since a real GPU would not make the host wait.
void SimulateWork(void* stream, const char* name, const SimulatedAccess* accesses, size_t count);
void SimulateSynchronize(void* stream);

void* SimulatedEvent();
void SimulateDestroyEvent(void* event);
void SimulateRecord(void* event, void* stream);
void SimulateWait(void* stream, void* event);
bool SimulatedReached(void* event);

}  // extern "C"
#pragma GCC visibility pop

#endif  // SHARDLINE_TESTS_SIMULATED_STREAMS_H_
