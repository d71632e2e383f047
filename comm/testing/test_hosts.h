#ifndef SHARDLINE_COMM_TESTING_TEST_HOSTS_H_
#define SHARDLINE_COMM_TESTING_TEST_HOSTS_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/shm/connection.h"
#include "gtest/gtest.h"

namespace shardline {

// The host of each rank.
using Hosts = std::vector<int>;

// One host, a host for each rank, and hosts of unequal sizes whose ranks are not in a row.
inline auto HostLayouts() {
  return testing::Values(Hosts{0, 0}, Hosts{0, 0, 0}, Hosts{0, 1}, Hosts{0, 1, 2, 3, 4},
                         Hosts{0, 1, 0}, Hosts{0, 1, 1, 2, 1, 2});
}
std::string NameOfHosts(const testing::TestParamInfo<Hosts>& info);

// Runs `body` for each rank of a new group, on a thread of its own, with a fake network.
void RunOnHosts(const Hosts& hosts,
                const std::function<void(const std::shared_ptr<Connection>&, int rank)>& body);

}  // namespace shardline

#endif  // SHARDLINE_COMM_TESTING_TEST_HOSTS_H_
