// How ranks meet, and collectives on host memory that never hang.

#ifndef SHARDLINE_SDK_SHARDLINE_COMM_H_
#define SHARDLINE_SDK_SHARDLINE_COMM_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "shardline/core.h"

namespace shardline::sdk {

// Keys and values that all ranks see, such as etcd's. Must be thread-safe. No call may wait for
// another rank, and each needs a deadline of its own.
class Store {
 public:
  virtual ~Store() = default;

  // Keys have only letters, digits, '-' and '.'. A value is 0 to 1 MiB of any bytes, and replaces
  // an earlier one. Other ranks see all of it or none.
  virtual Status Set(const std::string& key, const std::string& value) = 0;
  // Returns the value and removes it, or returns nothing. Only one rank ever takes a key.
  virtual Result<std::optional<std::string>> Take(const std::string& key) = 0;
};

// A store in a directory that all ranks share, which is created if it is missing.
SHARDLINE_API Result<std::shared_ptr<Store>> OpenFileStore(const std::string& directory);

// Messages between ranks, as shardline/mpi.h sends them. The same rules hold as for a Store.
class Network {
 public:
  virtual ~Network() = default;

  // Messages of one topic from one rank to another keep their order.
  virtual Status Send(int to, const std::string& topic, std::string bytes) = 0;
  // The next one, if it has arrived.
  virtual Result<std::optional<std::string>> Receive(int from, const std::string& topic) = 0;
};

// This process among the others. Ranks of one host, container and user talk through shared memory.
struct Job {
  int rank = 0;
  int size = 1;
  // The rank's number on its host, for choosing a GPU.
  int local_rank = 0;
  // The same on all ranks. Jobs that share a store, or a host and no store, need different names,
  // and so does a restart.
  std::string name;
  // The longest that a rank waits for the others.
  double timeout_s = 600;

  // At most one of these. Ranks meet through it, and it carries what goes between hosts, except a
  // GPU's data. With neither, all ranks must be on one host.
  std::shared_ptr<Store> store;
  std::shared_ptr<Network> network;
};

// The job that torchrun, srun or mpirun has started, or one of a single rank. If it spans hosts,
// the ranks meet in `directory`, which they must share. No thread may change the environment
// meanwhile.
SHARDLINE_API Result<Job> JobFromEnvironment(const std::string& directory = "");

enum class Scalar : uint8_t { kUint8, kInt32, kInt64, kFloat16, kBFloat16, kFloat32, kFloat64 };
enum class ReduceOp : uint8_t { kSum, kAverage, kProduct, kMin, kMax };

// Blocking collectives. All ranks must make the same calls in the same order. If they differ, die,
// pass a bad argument or miss the deadline, the call fails with an error that names them, as do all
// later calls. The live ranks may then create another communicator, of a job that has only them.
//
// One thread at a time may use it, except that any may call Abort. Communicators are independent.
class SHARDLINE_API Communicator {
 public:
  // Collective. The ranks create their communicators and engines one at a time, in one order.
  // Only the deadline ends its wait for a rank that never comes.
  static Result<std::unique_ptr<Communicator>> Create(const Job& job);
  // Waits for no other rank.
  virtual ~Communicator() = default;

  // Those of the job.
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Returns when all ranks have called it.
  virtual Status Barrier() = 0;
  // Copies the `data` of rank `root` to that of the others.
  virtual Status Broadcast(void* data, int64_t bytes, int root) = 0;
  // `receive` has `bytes` for each rank.
  virtual Status AllGather(const void* send, void* receive, int64_t bytes) = 0;
  // Both have `bytes` for each rank.
  virtual Status AllToAll(const void* send, void* receive, int64_t bytes) = 0;
  // All ranks get the same bits.
  virtual Status AllReduce(void* data, int64_t count, Scalar scalar, ReduceOp op) = 0;
  // `send` has `count` elements for each rank.
  virtual Status ReduceScatter(const void* send, void* receive, int64_t count, Scalar scalar,
                               ReduceOp op) = 0;

  // Makes a call that is waiting, and all later ones, fail on every rank.
  virtual void Abort() = 0;
};

}  // namespace shardline::sdk

#endif  // SHARDLINE_SDK_SHARDLINE_COMM_H_
