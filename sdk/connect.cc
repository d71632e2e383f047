#include "sdk/connect.h"

#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "core/base/fingerprint.h"
#include "core/base/status_macros.h"
#include "sdk/border.h"

namespace shardline::sdk {
namespace {

using Message = absl::StatusOr<std::optional<std::string>>;

std::string Digest(const std::string& name) {
  return absl::StrCat(absl::Hex(Fingerprint(std::as_bytes(std::span(name)))));
}

// Each message has a key of its own, with its number among those of its ranks and topic.
class StoreTransport final : public MessageTransport {
 public:
  explicit StoreTransport(const Job& job)
      : store_(job.store), job_(Digest(job.name)), rank_(job.rank) {}

  absl::Status Send(int to, const std::string& topic, std::string bytes) override {
    const std::string line = Line(rank_, to, topic);
    const std::string key = absl::StrCat(line, Count(line, 1));
    return Caught([&] { return In(store_->Set(key, bytes)); });
  }

  Message Receive(int from, const std::string& topic) override {
    const std::string line = Line(from, rank_, topic);
    const std::string key = absl::StrCat(line, Count(line, 0));
    Message next = Caught([&] { return In(store_->Take(key)); });
    if (next.ok() && next->has_value()) Count(line, 1);
    return next;
  }

 private:
  std::string Line(int from, int to, const std::string& topic) const {
    return absl::StrCat(job_, ".", topic, ".", from, "-", to, ".");
  }

  // Returns the count as it was.
  int64_t Count(const std::string& line, int more) {
    const absl::MutexLock lock(&mutex_);
    return (counts_[line] += more) - more;
  }

  const std::shared_ptr<Store> store_;
  const std::string job_;
  const int rank_;
  absl::Mutex mutex_;
  std::map<std::string, int64_t> counts_ ABSL_GUARDED_BY(mutex_);
};

class NetworkTransport final : public MessageTransport {
 public:
  explicit NetworkTransport(const Job& job) : network_(job.network), job_(Digest(job.name) + ".") {}

  absl::Status Send(int to, const std::string& topic, std::string bytes) override {
    return Caught([&] { return In(network_->Send(to, job_ + topic, std::move(bytes))); });
  }

  Message Receive(int from, const std::string& topic) override {
    return Caught([&] { return In(network_->Receive(from, job_ + topic)); });
  }

 private:
  const std::shared_ptr<Network> network_;
  const std::string job_;
};

absl::Status Validate(const Job& job) {
  if (job.rank < 0 || job.rank >= job.size) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no rank ", job.rank, " among ", job.size));
  }
  if (!(job.timeout_s > 0 && job.timeout_s <= 1e6)) {
    return absl::InvalidArgumentError("timeout_s must be positive, and at most 1e6");
  }
  if (job.store != nullptr && job.network != nullptr) {
    return absl::InvalidArgumentError("a job has a store or a network, and not both");
  }
  if (job.size > 1 && job.store == nullptr && job.network == nullptr && job.name.empty()) {
    return absl::InvalidArgumentError("a job of several ranks needs a name, a store or a network");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Membership> Connect(const Job& job) {
  SHARDLINE_RETURN_IF_ERROR(Validate(job));
  ConnectionOptions options;
  options.set_rank(job.rank);
  options.set_size(job.size);
  options.set_timeout_s(job.timeout_s);
  const std::string host_id = OwnHostId(HostName());
  if (job.store != nullptr) {
    return Rendezvous(options, std::make_shared<StoreTransport>(job), host_id);
  }
  if (job.network != nullptr) {
    return Rendezvous(options, std::make_shared<NetworkTransport>(job), host_id);
  }
  HostMap map = MapHosts(Digest(absl::StrCat(job.name, " ", job.size, " ", host_id)),
                         std::vector(job.size, host_id), /*share_memory=*/true);
  options.set_name(map.SegmentName(job.rank));
  SHARDLINE_ASSIGN_OR_RETURN(auto connection, Connection::Create(options));
  return Membership{std::move(connection), std::move(map)};
}

}  // namespace shardline::sdk
