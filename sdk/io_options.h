#ifndef SHARDLINE_SDK_IO_OPTIONS_H_
#define SHARDLINE_SDK_IO_OPTIONS_H_

#include "aio/options.pb.h"
#include "shardline/aio.h"

namespace shardline::sdk {

inline shardline::IoOptions In(const IoOptions& given) {
  shardline::IoOptions options;
  options.set_block_size(given.block_size);
  options.set_queue_depth(given.queue_depth);
  options.set_intra_op_parallelism(given.intra_op_parallelism);
  options.set_timeout_s(given.timeout_s);
  return options;
}

}  // namespace shardline::sdk

#endif  // SHARDLINE_SDK_IO_OPTIONS_H_
