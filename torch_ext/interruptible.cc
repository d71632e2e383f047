#include "torch_ext/interruptible.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "comm/health/failure.h"
#include "pybind11/pybind11.h"

namespace shardline {

void Interruptible::Look() {
  if (!first_look_.has_value()) first_look_ = absl::Now();
  if (raised_ || absl::Now() - *first_look_ < absl::Seconds(1)) return;
  const WaitHook::End* stalled = WaitHook::Stalled();
  if (may_compute_ && stalled == nullptr && !WaitsForOthers()) return;
  {
    const pybind11::gil_scoped_acquire gil;
    // Other signals' handlers, which may well call a collective, stay put until the call returns.
    if (PyOS_InterruptOccurred() == 0) return;
    PyErr_SetInterrupt();  // The question has cleared it.
    if (PyErr_CheckSignals() == 0) return;
    raised_ = std::make_exception_ptr(pybind11::error_already_set());
  }
  const Topology& topology = connection_.topology();
  const int rank = topology.job_rank(topology.rank());
  const absl::Status failure = connection_.Fail(ToStatus(MakeFailure(Failure::INTERRUPT, rank)));
  if (stalled != nullptr) (*stalled)(failure);
}

bool Interruptible::WaitsForOthers() const {
  const Topology& topology = connection_.topology();
  const auto unfinished = [](const Journal::Entry& entry) { return entry.end_ns == 0; };
  return topology.size() > 1 &&
         std::ranges::any_of(connection_.journal().Entries(topology.member()), unfinished);
}

}  // namespace shardline
