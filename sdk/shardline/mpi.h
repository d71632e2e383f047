// Jobs over MPI. It is all in this header, so it fits any MPI, and no other part needs one.

#ifndef SHARDLINE_SDK_SHARDLINE_MPI_H_
#define SHARDLINE_SDK_SHARDLINE_MPI_H_

#include <mpi.h>

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>

#include "shardline/comm.h"
#include "shardline/core.h"

namespace shardline::sdk {
namespace internal {

// MPI cannot cancel a transfer, so each has bytes of its own, which a failure may leave behind.
class MpiNetwork final : public Network {
 public:
  explicit MpiNetwork(MPI_Comm own) : comm_(own) {}

  ~MpiNetwork() override {
    pusher_.request_stop();
    pusher_.join();
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized != 0) return;
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
    while (Advance().ok() && !(sending_->empty() && receiving_->empty())) {
      if (std::chrono::steady_clock::now() > deadline) break;
      std::this_thread::yield();
    }
    for (auto* transfers : {&sending_, &receiving_}) {
      if (!(*transfers)->empty()) static_cast<void>(transfers->release());
    }
  }

  Status Send(int to, const std::string& topic, std::string bytes) override {
    bytes.append(1, '\0').append(topic);
    const std::lock_guard lock(mutex_);
    Transfer& own = sending_->emplace_back(Transfer{to, std::move(bytes)});
    const int size = static_cast<int>(own.bytes.size());
    posted_.notify_one();
    return Check(MPI_Isend(own.bytes.data(), size, MPI_BYTE, to, 0, comm_, &own.request));
  }

  Result<std::optional<std::string>> Receive(int from, const std::string& topic) override {
    const std::lock_guard lock(mutex_);
    if (Status status = Advance(); !status.ok()) return status;
    std::optional<std::string> next;
    if (const auto found = arrived_.find({from, topic}); found != arrived_.end()) {
      next = std::move(found->second.front());
      found->second.pop_front();
      if (found->second.empty()) arrived_.erase(found);
    }
    return next;
  }

  static Status Check(int code) {
    if (code == MPI_SUCCESS) return {};
    std::array<char, MPI_MAX_ERROR_STRING> text = {};
    int length = 0;
    MPI_Error_string(code, text.data(), &length);
    return {Status::Code::kUnavailable, "MPI failed: " + std::string(text.data(), length)};
  }

 private:
  struct Transfer {
    int rank;
    std::string bytes;  // The message, a zero and the topic.
    MPI_Request request = MPI_REQUEST_NULL;
  };

  // MPI moves a message only within its calls, and the sender may make no other for a long time.
  void Push(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (posted_.wait(lock, stop, [this] { return !sending_->empty(); }) &&
           !stop.stop_requested()) {
      if (!Advance().ok()) return;
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      lock.lock();
    }
  }

  Status Advance() {
    int code = MPI_SUCCESS;
    const auto done = [&](Transfer& transfer) {
      int flag = 0;
      if (code == MPI_SUCCESS) code = MPI_Test(&transfer.request, &flag, MPI_STATUS_IGNORE);
      return code == MPI_SUCCESS && flag != 0;
    };
    sending_->remove_if(done);
    for (int found = 1; code == MPI_SUCCESS && found != 0;) {
      MPI_Message message;
      MPI_Status status;
      int size = 0;
      code = MPI_Improbe(MPI_ANY_SOURCE, 0, comm_, &found, &message, &status);
      if (code != MPI_SUCCESS || found == 0) break;
      MPI_Get_count(&status, MPI_BYTE, &size);
      Transfer& own = receiving_->emplace_back(Transfer{status.MPI_SOURCE, std::string(size, 0)});
      code = MPI_Imrecv(own.bytes.data(), size, MPI_BYTE, &message, &own.request);
    }
    for (; !receiving_->empty() && done(receiving_->front()); receiving_->pop_front()) {
      auto& [rank, bytes, request] = receiving_->front();
      const size_t end = bytes.rfind('\0');
      auto& queue = arrived_[{rank, bytes.substr(end + 1)}];
      bytes.resize(end);
      queue.push_back(std::move(bytes));
    }
    return Check(code);
  }

  const MPI_Comm comm_;  // Freeing it is collective, so MPI_Finalize does that.
  std::mutex mutex_;
  std::unique_ptr<std::list<Transfer>> sending_ = std::make_unique<std::list<Transfer>>();
  std::unique_ptr<std::list<Transfer>> receiving_ = std::make_unique<std::list<Transfer>>();
  std::map<std::pair<int, std::string>, std::deque<std::string>> arrived_;
  std::condition_variable_any posted_;
  std::jthread pusher_{[this](const std::stop_token& stop) { Push(stop); }};
};

}  // namespace internal

// Collective, with MPI's own deadline. The job has the ranks of `comm`. MPI must have been started
// with MPI_THREAD_MULTIPLE, and the job and all that was made of it must go before MPI_Finalize.
inline Result<Job> JobFromMpi(MPI_Comm comm) {
  int started = 0;
  int level = MPI_THREAD_SINGLE;
  MPI_Initialized(&started);
  if (started != 0) MPI_Query_thread(&level);
  if (level != MPI_THREAD_MULTIPLE) {
    return Status(Status::Code::kInvalidArgument,
                  "start MPI by MPI_Init_thread, with MPI_THREAD_MULTIPLE");
  }
  Job job;
  MPI_Comm own;
  MPI_Comm host;
  if (Status status = internal::MpiNetwork::Check(MPI_Comm_dup(comm, &own)); !status.ok()) {
    return status;
  }
  MPI_Comm_set_errhandler(own, MPI_ERRORS_RETURN);
  MPI_Comm_rank(own, &job.rank);
  MPI_Comm_size(own, &job.size);
  const int code = MPI_Comm_split_type(own, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  if (Status status = internal::MpiNetwork::Check(code); !status.ok()) return status;
  MPI_Comm_rank(host, &job.local_rank);
  MPI_Comm_free(&host);
  try {
    job.network = std::make_shared<internal::MpiNetwork>(own);
  } catch (const std::exception& error) {
    return Status(Status::Code::kFailed, error.what());
  }
  return job;
}

}  // namespace shardline::sdk

#endif  // SHARDLINE_SDK_SHARDLINE_MPI_H_
