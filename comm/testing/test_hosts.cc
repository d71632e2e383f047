#include "comm/testing/test_hosts.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "comm/testing/fake_network.h"
#include "comm/testing/test_ranks.h"
#include "core/base/test_matchers.h"

namespace shardline {

std::string NameOfHosts(const testing::TestParamInfo<Hosts>& info) {
  return absl::StrJoin(info.param, "");
}

void RunOnHosts(const Hosts& hosts,
                const std::function<void(const std::shared_ptr<Connection>&, int)>& body) {
  const int size = static_cast<int>(hosts.size());
  ConnectionOptions common = TestConnectionOptions(size, 60);
  common.mutable_hosts()->Add(hosts.begin(), hosts.end());
  std::vector<std::unique_ptr<Network>> networks(size);
  if (std::ranges::max(hosts) > 0) networks = MakeFakeNetworks(size);
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      ConnectionOptions options = common;
      options.set_rank(rank);
      options.set_name(absl::StrCat(common.name(), "-", hosts[rank]));
      const auto connection = Connection::Create(options, std::move(networks[rank]));
      ASSERT_OK(connection);
      body(*connection, rank);
    });
  }
}

}  // namespace shardline
