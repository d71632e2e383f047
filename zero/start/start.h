// Takes a rank from a connection to a running engine, for Python and for the SDK.
//
// Start-up has these steps. Every rank of the group takes them, and no other rank has a part.
//
//  1. Find the rank and the size (comm/start/launcher.h), unless the caller has a group already.
//     Only this step looks at the whole job. The later ones get the group: its ranks and its store.
//  2. Exchange host ids through the store, and map the hosts (comm/start/host_map.h). Nothing
//     else connects the ranks yet, so a rank that never comes is named here, at the deadline.
//  3. Connect: through shared memory within a host, and through a network between hosts. That is
//     Gloo in Python, and the caller's store or network in the SDK. From here on a rank that dies
//     is noticed.
//  4. Choose the path (ChoosePath). The front end then completes its options, since the stage
//     "auto" and the planner's limits depend on the path and on the ranks of the machine.
//
// StartEngine takes the rest:
//
//  5. Open the channels, before anything that may fail on one rank alone, so that the ranks can
//     tell each other of such a failure.
//  6. Get ready alone: the disk's threads, the device and NCCL's library.
//  7. Agree that all are ready, that they have the same options, and that no two have the same GPU.
//     This must precede NCCL, whose start would wait for a rank that has given up, and the engine,
//     whose layout each rank works out from its own options.
//  8. Narrow the channels to the data ranks of this rank's part. Parts may differ in their
//     parameters and domains, and in no other option.
//  9. Make the engine's group, on NCCL or on the channels, and create the engine.
//
// The front end then gives the weights their first values.

#ifndef SHARDLINE_ZERO_START_START_H_
#define SHARDLINE_ZERO_START_START_H_

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "aio/options.pb.h"
#include "comm/shm/connection.h"
#include "comm/start/host_map.h"
#include "core/cpu/options.pb.h"
#include "core/cuda/cuda_device.h"
#include "core/device/allocator.h"
#include "zero/engine.h"

namespace shardline {

// Returns options that have only `share_memory`, `force_collectives` and `ranks_on_host`. CPU ranks
// take the shared path if every shard group is on one host, and all others the copying path. A
// shard group is a `run` of that many ranks, or all if that is 0. With `always_copy` those take it
// too, and so does a lone rank, which otherwise needs neither.
EngineOptions ChoosePath(const HostMap& map, int rank, bool on_gpu, bool always_copy, int run);

// The GPU that a rank asks for.
struct GpuRequest {
  // The names of the two libraries.
  std::string driver;
  std::string nccl;
  // Whether NCCL may be loaded here. A process that has torch must use the copy that torch loaded.
  bool load_nccl = false;
  // As in NcclOptions.
  double exit_after_s = 0;
  // The arguments of CudaDevice::Create.
  int ordinal = 0;
  CUstream stream = nullptr;
  std::shared_ptr<Allocator> allocator;
  // Ranks with the same one are refused. If it is empty, that check is left to NCCL.
  std::string identity;
  // Ends that refusal. It tells the front end's users how to train on the CPU instead.
  std::string cpu_remedy;
};

// All that a front end says about a rank's engine.
struct StartRequest {
  EngineOptions engine;  // Includes those of ChoosePath.
  IoOptions io;          // Used only if `engine` puts something on the disk.
  // Without a GPU the engine runs on the CPU, with the `ranks_on_host` of `engine`.
  std::optional<GpuRequest> gpu;
  CpuDeviceOptions cpu;
  bool symmetric_memory = false;  // As in NcclOptions.
};

struct StartedEngine {
  std::unique_ptr<Engine> engine;
  Device* device = nullptr;    // The engine's.
  CudaDevice* cuda = nullptr;  // The same, if it is a GPU.
};

// Collective, on a connection that has no channels yet. A rank whose front end could not make its
// request passes that error, and all ranks return it. The same holds for a failure in steps 6 or 7.
absl::StatusOr<StartedEngine> StartEngine(const std::shared_ptr<Connection>& connection,
                                          const absl::StatusOr<StartRequest>& request);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_START_START_H_
