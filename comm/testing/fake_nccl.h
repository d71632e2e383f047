#ifndef SHARDLINE_COMM_TESTING_FAKE_NCCL_H_
#define SHARDLINE_COMM_TESTING_FAKE_NCCL_H_

#include "comm/nccl/nccl_api.h"

namespace shardline {

// NCCL's functions over FakeGpus, in threads or processes of one host, with their real names.
//
// As the manual allows of a communicator that does not block, a call reaches its stream only after
// it has been polled, and no other may come before that. A collective compares nothing, and waits
// for a missing rank until its own communicator is aborted.
//
// Besides the functions' names, FakeGpu::FailCall takes:
//   "nccl background"   an asynchronous error
//   "nccl kernel"       a collective that never ends
//   "nccl start"        a creation that never ends
//   "nccl launch"       a launch that waits for all work on the GPU, as when CUDA's queue is full
//
// FakeGpu::calls("bytes to N") tells what a GPU has sent to rank N. Collectives go round a ring.
NcclApi FakeNcclApi();

}  // namespace shardline

#endif  // SHARDLINE_COMM_TESTING_FAKE_NCCL_H_
