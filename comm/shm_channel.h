#ifndef SHARDLINE_COMM_SHM_CHANNEL_H_
#define SHARDLINE_COMM_SHM_CHANNEL_H_

#include <cstdint>
#include <memory>

#include "comm/channel.h"
#include "comm/shm_board.h"
#include "core/buffer.h"

namespace shardline {

// The size of a channel's staging memory: two slots a rank, of at least `slot_bytes`.
int64_t ShmStagingBytes(int ranks, int64_t slot_bytes);

// A channel that passes data through `staging`, which all ranks share, a slot at a time.
// Sums are taken in rank order.
std::unique_ptr<Channel> MakeShmChannel(std::shared_ptr<ShmBoard> board, int lane, Buffer staging);

}  // namespace shardline

#endif  // SHARDLINE_COMM_SHM_CHANNEL_H_
