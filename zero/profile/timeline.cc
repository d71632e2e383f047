#include "zero/profile/timeline.h"

#include <chrono>
#include <utility>
#include <vector>

namespace shardline {
namespace {

// About 100 MiB.
constexpr int kMostSpans = 1 << 19;

class RecordedCommunicator final : public Communicator {
 public:
  RecordedCommunicator(std::unique_ptr<Communicator> inner, std::string lane,
                       std::shared_ptr<TimelineRecorder> recorder)
      : inner_(std::move(inner)), lane_(std::move(lane)), recorder_(std::move(recorder)) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }
  void Abort() override { inner_->Abort(); }

  void LaunchTogether(Stream& stream, std::vector<Collective> collectives) override {
    if (!recorder_->recording() || collectives.empty()) {
      inner_->LaunchTogether(stream, std::move(collectives));
      return;
    }
    const auto begin = std::make_shared<std::atomic<double>>();
    auto end = [begin, recorder = recorder_, lane = lane_, name = collectives.front().label] {
      recorder->Add(lane, name, *begin, NowSeconds());
      return absl::OkStatus();
    };
    stream.Enqueue([begin] {
      *begin = NowSeconds();
      return absl::OkStatus();
    });
    inner_->LaunchTogether(stream, std::move(collectives));
    stream.Enqueue(std::move(end));
  }

 private:
  const std::unique_ptr<Communicator> inner_;
  const std::string lane_;
  const std::shared_ptr<TimelineRecorder> recorder_;
};

}  // namespace

double NowSeconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void TimelineRecorder::Start() {
  const absl::MutexLock lock(&mutex_);
  start_ = NowSeconds();
  timeline_.Clear();
  recording_ = true;
}

Timeline TimelineRecorder::Stop() {
  const absl::MutexLock lock(&mutex_);
  recording_ = false;
  return std::exchange(timeline_, {});
}

void TimelineRecorder::Add(std::string_view lane, std::string_view name, double begin, double end) {
  const absl::MutexLock lock(&mutex_);
  if (!recording_ || begin < start_ || timeline_.spans_size() == kMostSpans) return;
  Span& span = *timeline_.add_spans();
  span.set_lane(lane);
  span.set_name(name);
  span.set_begin_seconds(begin - start_);
  span.set_end_seconds(end - start_);
}

std::unique_ptr<Communicator> Recorded(std::unique_ptr<Communicator> inner, std::string lane,
                                       std::shared_ptr<TimelineRecorder> recorder) {
  return std::make_unique<RecordedCommunicator>(std::move(inner), std::move(lane),
                                                std::move(recorder));
}

}  // namespace shardline
