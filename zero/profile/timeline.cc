#include "zero/profile/timeline.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace shardline {
namespace {

// About 100 MiB.
constexpr int kMostSpans = 1 << 19;

// In the order of Collective::Kind, and as torch.distributed spells them.
constexpr auto kOperations = std::to_array<std::string_view>(
    {"barrier", "broadcast", "all_gather", "all_to_all", "reduce_scatter", "all_reduce", "reduce",
     "gather", "scatter"});

// The size of the data before it is cut into pieces, or after they are joined.
int64_t WholeBytes(const Collective& call, int ranks) {
  int64_t bytes = 0;
  for (const Piece piece : call.sends) bytes += std::ssize(piece);
  if (call.sends.empty()) bytes = std::max(call.send_bytes(ranks), call.receive_bytes(ranks));
  for (const Collective::Array& array : call.further) bytes += array.bytes * ranks;
  return bytes;
}

std::string NameOfLaunch(const std::vector<Collective>& collectives, int ranks) {
  const Collective& first = collectives.front();
  const std::string_view operation = kOperations[static_cast<int>(first.kind)];
  if (first.kind == Collective::Kind::kBarrier) return absl::StrCat(operation, ", ", first.label);
  int64_t bytes = 0;
  for (const Collective& call : collectives) bytes += WholeBytes(call, ranks);
  return Ranges::Sized(operation, bytes, first.label);
}

class RecordedCommunicator final : public Communicator {
 public:
  RecordedCommunicator(std::unique_ptr<Communicator> inner, std::string lane,
                       std::shared_ptr<TimelineRecorder> recorder, Ranges& ranges)
      : inner_(std::move(inner)),
        lane_(std::move(lane)),
        recorder_(std::move(recorder)),
        ranges_(ranges) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }
  void Abort() override { inner_->Abort(); }

  void LaunchTogether(Stream& stream, std::vector<Collective> collectives) override {
    if (collectives.empty()) return;
    const Ranges::Range range =
        ranges_.OnDevice(stream, [&] { return NameOfLaunch(collectives, size()); });
    if (!recorder_->recording()) {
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
  Ranges& ranges_;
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
                                       std::shared_ptr<TimelineRecorder> recorder, Ranges& ranges) {
  return std::make_unique<RecordedCommunicator>(std::move(inner), std::move(lane),
                                                std::move(recorder), ranges);
}

}  // namespace shardline
