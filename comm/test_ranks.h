#ifndef SHARDLINE_COMM_TEST_RANKS_H_
#define SHARDLINE_COMM_TEST_RANKS_H_

#include <unistd.h>

#include <functional>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "comm/shm_group.h"
#include "core/test_matchers.h"

namespace shardline {

// Options for rank 0 of a new group, with slots so small that most transfers take many turns.
inline ShmOptions TestShmOptions(int size, double timeout_s) {
  ShmOptions options;
  options.set_name(absl::StrCat("test-", getpid(), "-", std::random_device()()));
  options.set_size(size);
  options.set_timeout_s(timeout_s);
  options.set_slot_bytes(1024);
  return options;
}

// Runs `body` for each rank of a new group, on a thread of its own.
inline void RunRanks(int size, const std::function<void(Group, int rank)>& body,
                     double timeout_s = 60) {
  ShmOptions options = TestShmOptions(size, timeout_s);
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < size; ++rank) {
    options.set_rank(rank);
    threads.emplace_back([&body, options] {
      absl::StatusOr<Group> group = ConnectShmGroup(options);
      ASSERT_OK(group);
      body(*std::move(group), options.rank());
    });
  }
}

}  // namespace shardline

#endif  // SHARDLINE_COMM_TEST_RANKS_H_
