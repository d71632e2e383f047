#ifndef SHARDLINE_CORE_DEVICE_STREAM_H_
#define SHARDLINE_CORE_DEVICE_STREAM_H_

#include <memory>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"

namespace shardline {

// A point in a stream. It is reached when all work queued before it has finished or failed.
class Event {
 public:
  virtual ~Event() = default;

  // Does not block. Once it is true, Synchronize tells whether the work succeeded.
  virtual bool Reached() const = 0;

  // Blocks until the event is reached, and returns its stream's first error. It has no deadline
  // of its own, because all work that depends on another process has one.
  virtual absl::Status Synchronize() const = 0;
};

using EventPtr = std::shared_ptr<const Event>;

// A queue of work that runs in order. Streams are ordered with each other only by events.
//
// The first error sticks: work queued after it is dropped, and a stream that waits for a failed
// one fails too. On a GPU all streams of the device fail together, and work that was queued
// already may still run. Destroying a stream waits for its work. Thread-safe.
class Stream {
 public:
  virtual ~Stream() = default;

  // Queues a function for the host to run. Neither it nor its destructor may call the device.
  virtual void Enqueue(absl::AnyInvocable<absl::Status()> task) = 0;

  // An event for the work that is queued so far. It is never null, even after a failure.
  virtual EventPtr Record() = 0;

  // Holds later work back until `event` is reached. A GPU cannot wait for an event of the host, so
  // there the call itself waits for one.
  virtual void Wait(EventPtr event) = 0;

  // The first error so far. Does not block.
  virtual absl::Status status() const = 0;

  // Holds later work back until the work that `other` has now is done.
  void WaitFor(Stream& other) {
    if (&other != this) Wait(other.Record());
  }
  // Blocks until the work so far is done, and returns the first error.
  absl::Status Synchronize() { return Record()->Synchronize(); }
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_DEVICE_STREAM_H_
