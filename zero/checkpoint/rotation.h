#ifndef SHARDLINE_ZERO_CHECKPOINT_ROTATION_H_
#define SHARDLINE_ZERO_CHECKPOINT_ROTATION_H_

#include <string>

#include "aio/system_calls.h"
#include "comm/health/lockstep.h"

namespace shardline {

// Removes checkpoints from `directory` until `keep` of the kind of `tag` are left, which has just
// been saved. Tags are of one kind if they differ only in their numbers, so "best" outlasts
// "step10". Those that were saved first go first, but never `spared`.
//
// Each gets the name of an unfinished save before it loses a file, so a crash leaves it whole or
// absent. All unfinished saves of the kind are removed then. What fails is left to the next call.
void RotateTags(SystemCalls& calls, const std::string& directory, const std::string& tag,
                const std::string& spared, int keep, Lockstep& ranks);

// The name of the tag's directory until its first save is committed.
std::string PartialName(const std::string& tag);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_ROTATION_H_
