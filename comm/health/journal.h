#ifndef SHARDLINE_COMM_HEALTH_JOURNAL_H_
#define SHARDLINE_COMM_HEALTH_JOURNAL_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/collective/lane.h"
#include "comm/health/failure.pb.h"
#include "core/device/buffer.h"

namespace shardline {

// The last operations of a host's members, in shared memory, so that a member's entries outlive it.
//
// Any thread may read. One thread at a time may write each lane, and never waits for a reader:
// 1. The writer sets a slot's number to 0, fills the slot, and then sets the new number.
// 2. A reader copies the slot, and keeps the copy only if the number is the same before and after.
class Journal {
 public:
  static constexpr int kEntries = 64;  // For each lane of each member.

  struct Entry {
    Lane lane;
    int64_t number;  // Counts the lane's operations from 1.
    std::string description;
    // Since 1970. The end is 0 until the operation has ended.
    int64_t begin_ns;
    int64_t end_ns;
    bool failed;
  };

  // How much shared memory a host of `members` needs.
  static int64_t Bytes(int members);

  // `memory` is the same Bytes() of zeros for every member.
  Journal(int member, Buffer memory);

  // Records that this member has begun an operation, and returns its number.
  int64_t Begin(Lane lane, std::string_view description);
  // Records its end, unless later operations have overwritten its entry.
  void End(Lane lane, int64_t number, bool failed);

  // Where the program is while it makes no operation, such as a line of its source. The next
  // operation erases it.
  void SetLocation(std::string_view location);

  // Any thread of the member calls it between the naps of a wait.
  void NoteWaiting();
  // The same for a wait in another connection or on a device. Call it at least once a second.
  void NoteWaitingElsewhere();
  // Unlike an operation that has not ended, this is false of a process that is stopped.
  bool IsWaiting(int member) const;

  // All that the journal still holds of a member, by lane and then by number.
  std::vector<Entry> Entries(int member) const;
  // The last operation that has not ended, or else the last of all.
  std::optional<Entry> Latest(int member, Lane lane) const;
  // The member's location and its unfinished operations. The caller fills in the rank.
  RankState Activity(int member) const;

 private:
  struct Page;

  Page& page(int member) const;
  std::optional<Entry> Read(int member, Lane lane, int64_t number) const;

  const int member_;
  const Buffer memory_;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_HEALTH_JOURNAL_H_
