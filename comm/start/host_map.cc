#include "comm/start/host_map.h"

#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <map>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace shardline {

std::string HostMap::SegmentName(int rank) const { return absl::StrCat(name, "-", hosts.at(rank)); }

std::string HostName() {
  std::array<char, 256> name = {};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string OwnHostId(const std::string& host_name) {
  std::string boot;  // It tells two machines of the same name apart.
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::string id = absl::StrCat(absl::CHexEscape(host_name), " ", boot, "|", geteuid());
  for (const char* space : {"/proc/self/ns/net", "/proc/self/ns/pid"}) {
    std::error_code unknown;
    absl::StrAppend(&id, " ", std::filesystem::read_symlink(space, unknown).string());
  }
  return id;
}

HostMap MapHosts(std::string name, const std::vector<std::string>& host_ids, bool share_memory) {
  HostMap map = {.name = std::move(name)};
  std::map<std::string, int> hosts;
  std::map<std::string, int> machines;
  for (int rank = 0; rank < std::ssize(host_ids); ++rank) {
    const std::string& id = host_ids[rank];
    map.hosts.push_back(share_memory ? hosts.try_emplace(id, rank).first->second : rank);
    map.machines.push_back(machines.try_emplace(id.substr(0, id.rfind('|')), rank).first->second);
  }
  return map;
}

}  // namespace shardline
