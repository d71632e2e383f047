#ifndef SHARDLINE_CORE_DEVICE_JOINT_EVENT_H_
#define SHARDLINE_CORE_DEVICE_JOINT_EVENT_H_

#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "core/device/stream.h"

namespace shardline {

// The end of a task on the host, and of work on a device that belongs to it. The task may set
// `device` itself, or leave it null.
struct JointEvent final : Event {
  bool Reached() const override {
    return host->Reached() && (device == nullptr || device->Reached());
  }

  absl::Status Synchronize() const override {
    absl::Status status = host->Synchronize();
    if (device != nullptr) status.Update(device->Synchronize());
    return status;
  }

  EventPtr host;
  EventPtr device;
};

// An event that is reached when both are. `device` may be null. The host's error comes first.
inline EventPtr Both(EventPtr host, EventPtr device) {
  auto event = std::make_shared<JointEvent>();
  event->host = std::move(host);
  event->device = std::move(device);
  return event;
}

}  // namespace shardline

#endif  // SHARDLINE_CORE_DEVICE_JOINT_EVENT_H_
