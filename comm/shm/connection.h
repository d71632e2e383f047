#ifndef SHARDLINE_COMM_SHM_CONNECTION_H_
#define SHARDLINE_COMM_SHM_CONNECTION_H_

#include <atomic>
#include <memory>
#include <vector>

#include "absl/base/call_once.h"
#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "comm/collective/network.h"
#include "comm/collective/options.pb.h"
#include "comm/collective/topology.h"
#include "comm/health/journal.h"
#include "comm/shm/control_block.h"
#include "comm/shm/team.h"

namespace shardline {

// One rank's place in a group: shared memory with the members of its host, and a network to the
// rest. The channels and the mailbox that are opened on it fail together. A host's members must
// open them in the same order. It uses no space in /dev/shm.
class Connection {
 public:
  // Collective. `network` may be null if there is one host.
  static absl::StatusOr<std::shared_ptr<Connection>> Create(
      const ConnectionOptions& options, std::unique_ptr<Network> network = nullptr);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() { Close(); }

  // The parts, which live as long as the connection.
  const Topology& topology() const { return topology_; }
  Journal& journal() { return journal_; }
  ControlBlock& control_block() { return control_block_; }
  Team& team() { return *team_; }                      // Of all ranks.
  Network* network() const { return network_.get(); }  // Null if there is one host.
  int64_t slot_bytes() const { return slot_bytes_; }

  // The rest is thread-safe.

  // Collective among the members of `topology`, which is narrowed from the connection's. `tag` is
  // as in Team, and must be random: the members meet under it. It lives as long as the connection.
  absl::StatusOr<Team*> FormTeam(Topology topology, uint64_t tag);
  // That of all ranks, and those that have been formed.
  std::vector<Team*> teams() const;

  // The deadline of a wait that has none of its own. A change applies to later waits.
  double timeout_s() const { return timeout_s_; }
  void set_timeout_s(double timeout_s) { timeout_s_ = timeout_s; }

  // Fails the group on all ranks, and returns its first failure, which may have a deeper cause.
  // The control block tells this host, the network's Explain settles the cause with the other
  // hosts, and the network's Disconnect ends their waits. That takes a few seconds at most.
  absl::Status Fail(const absl::Status& cause);
  // The same at once, because this rank gives up.
  void Abort();
  // OK until this rank has heard of a failure. Fail then returns its cause.
  absl::Status status() const { return control_block_.status(); }

  // The failure of a wait for `rank` that shared memory or the network has given up.
  absl::Status LossOf(int rank, const Wait& wait) const;

  // Tells the others that this rank makes no more calls. That is no failure for the others until
  // they need this rank.
  void Close();
  bool closed() const { return closed_; }

 private:
  Connection(const ConnectionOptions& options, std::unique_ptr<Network> network, Buffer journal,
             Buffer control_block);

  const Topology topology_;
  const int64_t slot_bytes_;
  const std::unique_ptr<Network> network_;
  Journal journal_;
  ControlBlock control_block_;
  std::unique_ptr<Team> team_;
  mutable absl::Mutex mutex_;
  std::vector<std::unique_ptr<Team>> formed_ ABSL_GUARDED_BY(mutex_);
  std::atomic<double> timeout_s_;
  std::atomic<bool> closed_ = false;
  absl::once_flag explained_;
  absl::Status failure_;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_SHM_CONNECTION_H_
