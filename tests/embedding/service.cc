// A service with an abseil and a Protobuf of its own, which links only comm and aio.
// It prints what the test compares.

#include <csignal>
#include <cstdio>
#include <stdexcept>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/wrappers.pb.h"
#include "shardline/aio.h"
#include "shardline/comm.h"

namespace sl = shardline::sdk;

namespace {

class ThrowingStore final : public sl::Store {
 public:
  sl::Status Set(const std::string& /*key*/, const std::string& /*value*/) override {
    throw std::runtime_error("the store is down");
  }
  sl::Result<std::optional<std::string>> Take(const std::string& /*key*/) override {
    throw std::runtime_error("the store is down");
  }
};

int CountHandlers() {
  int handlers = 0;
  for (int number = 1; number < SIGRTMIN - 2; ++number) {
    struct sigaction action = {};
    sigaction(number, nullptr, &action);
    handlers += action.sa_handler != SIG_DFL ? 1 : 0;
  }
  return handlers;
}

}  // namespace

int main(int /*count*/, char** arguments) {
  const int handlers = CountHandlers();
  google::protobuf::StringValue message;
  message.set_value(absl::StrCat("sum ", 2));
  std::string bytes = message.SerializeAsString();
  std::string back(bytes.size(), ' ');

  const auto ranks = *sl::Communicator::Create({});
  const auto io = *sl::Io::Create();
  const auto file = *io->Open(arguments[1], sl::File::Mode::kReadWrite);
  const bool ok = ranks->Broadcast(bytes.data(), std::ssize(bytes), 0).ok() &&
                  file->Write(3, {bytes.data(), std::ssize(bytes)})->Wait().ok() &&
                  file->Read(3, {back.data(), std::ssize(back)})->Wait().ok();
  message.Clear();
  if (!ok || !message.ParseFromString(back)) return 1;

  sl::Job job = {.size = 2, .store = std::make_shared<ThrowingStore>()};
  const absl::Status refused = absl::AbortedError(sl::Communicator::Create(job).status().message());
  const auto* pool = google::protobuf::DescriptorPool::generated_pool();
  std::printf("%s; %s; %d new handlers; %s\n", message.value().c_str(), refused.ToString().c_str(),
              CountHandlers() - handlers,
              pool->FindFileByName("aio/options.proto") == nullptr ? "own pool" : "shared pool");
}
