// Decides which ranks of a group share a host and its memory, for Python and for the SDK.

#ifndef SHARDLINE_COMM_START_HOST_MAP_H_
#define SHARDLINE_COMM_START_HOST_MAP_H_

#include <string>
#include <vector>

namespace shardline {

// Where the ranks of a group are. It is the same on all of them.
struct HostMap {
  // Different for every group, also for one of the same ranks or of a restarted job.
  std::string name;
  // For each rank, the first rank that it talks to through shared memory. These are the `hosts` of
  // ConnectionOptions.
  std::vector<int> hosts;
  // For each rank, the first rank that has the same processors and RAM. Two containers on one
  // machine are two hosts.
  std::vector<int> machines;

  // The name under which the ranks of `rank`'s host find their shared memory.
  std::string SegmentName(int rank) const;
};

// The name of this machine, as gethostname gives it.
std::string HostName();

// Printable text that is the same for processes that can share memory. It stands for the machine,
// the user, and the namespaces of network and process ids.
std::string OwnHostId(const std::string& host_name);

// Takes the group's name, and the OwnHostId of each rank. Equal ids are one host, and ids that are
// equal up to their last '|' are one machine. Without `share_memory`, each rank is a host of its
// own.
HostMap MapHosts(std::string name, const std::vector<std::string>& host_ids, bool share_memory);

}  // namespace shardline

#endif  // SHARDLINE_COMM_START_HOST_MAP_H_
