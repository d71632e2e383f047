// The commands that need no Python. The wheel's command hands them over to this program.

#include <cstdio>
#include <exception>
#include <functional>
#include <string>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "tools/cli/commands.h"

namespace shardline::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadInput = 2;

int Fail(std::string_view message, int code) {
  absl::FPrintF(stderr, "shardline: %s\n", absl::StrReplaceAll(message, {{"\n", " "}}));
  return code;
}

class CommandLine {
 public:
  CommandLine() {
    app_.require_subcommand(1);
    app_.set_version_flag("--version", SHARDLINE_VERSION);
    app_.footer("example: shardline doctor\nThe wheel's command has more, which need Python.");
    AddDoctor();
    AddCheckpoint();
    AddBench();
  }

  int Run(int count, char** arguments) {
    try {
      app_.parse(count, arguments);
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return app_.exit(error);
      return Fail(std::string(error.what()) + "; see --help", kBadInput);
    }
    const absl::StatusOr<Report> report = chosen_();
    if (!report.ok()) {
      return Fail(report.status().message(),
                  absl::IsInvalidArgument(report.status()) ? bad_argument_ : kFailed);
    }
    absl::PrintF("%s",
                 json_ ? report->facts.dump(1, ' ', false, Json::error_handler_t::replace) + "\n"
                       : report->text);
    return std::fflush(stdout) == 0 ? report->exit_code : Fail("cannot write the output", kFailed);
  }

 private:
  using Action = std::function<absl::StatusOr<Report>()>;

  CLI::App& Add(CLI::App& parent, const char* name, const char* summary, const std::string& example,
                Action action) {
    CLI::App& command = *parent.add_subcommand(name, summary);
    command.footer("example: shardline " + example);
    command.add_flag("--json", json_, "print the result as JSON");
    command.callback([this, action = std::move(action)] { chosen_ = action; });
    return command;
  }

  CLI::App& AddGroup(const char* name, const char* summary, const std::string& example) {
    return *app_.add_subcommand(name, summary)
                ->require_subcommand(1)
                ->footer("example: shardline " + example);
  }

  void AddDoctor() {
    CLI::App& doctor =
        Add(app_, "doctor", "try what this machine offers, and say how to mend what is missing",
            "doctor --directory /mnt/nvme", [this]() -> absl::StatusOr<Report> {
              if (!train_) return Doctor(doctor_);
              return absl::InvalidArgumentError("--train needs Python; use the wheel's command");
            });
    doctor.add_flag("--train", train_, "check training against plain PyTorch; see --train --help");
    doctor.add_option("--directory", doctor_.directory, "where to try the disk")
        ->capture_default_str();
    doctor.add_option("--driver", doctor_.driver, "NVIDIA's library")->capture_default_str();
    doctor.add_option("--nccl", doctor_.nccl, "NCCL's library")->capture_default_str()->take_last();
  }

  void AddCheckpoint() {
    CLI::App& group =
        AddGroup("checkpoint", "inspect or verify a checkpoint", "checkpoint verify run");
    const auto add = [&](const char* name, const char* summary, auto* function) {
      const auto action = [this, function] {
        bad_argument_ = kFailed;  // Whatever is wrong with a checkpoint gives one code.
        return function(path_);
      };
      Add(group, name, summary, absl::StrFormat("checkpoint %s runs/gpt", name), action)
          .add_option("path", path_, "a checkpoint's directory, or the one with the file `latest`")
          ->required();
    };
    add("inspect", "say what a checkpoint holds; --json lists its tensors", &InspectCheckpoint);
    add("verify", "check every byte of a checkpoint", &VerifyCheckpoint);
  }

  void AddBench() {
    CLI::App& group = AddGroup("bench", "measure this machine", "bench aio --directory /mnt/nvme");
    const auto add = [&](const char* name, const char* summary, const char* example,
                         Action action) {
      CLI::App* command = &Add(group, name, summary, example, std::move(action));
      command->option_defaults()->always_capture_default();
      command->add_option("--profile", profile_, "the file for `shardline plan --hardware`");
      return command;
    };
    const auto add_size = [](CLI::App* command, const char* name, int64_t& size, int64_t least,
                             const char* help) {
      command->add_option(name, size, help)
          ->transform(CLI::AsSizeValue(/*kb_is_1000=*/false).description(""))
          ->check(CLI::Range(least, int64_t{1} << 40).description(""))
          ->type_name("SIZE");
    };

    CLI::App* comm = add("comm", "measure collectives through this host's shared memory",
                         "bench comm --ranks 4", [this] { return BenchComm(comm_, profile_); });
    comm->add_option("--ranks", comm_.ranks, "each is a thread")->check(CLI::Range(2, 256));
    add_size(comm, "--max-bytes", comm_.max_bytes, 1024, "the largest tensor, such as 64MiB");

    CLI::App* aio =
        add("aio", "measure a disk, and find its best `aio` settings",
            "bench aio --directory /mnt/nvme", [this] { return BenchAio(aio_, profile_); });
    aio->add_option("--directory", aio_.directory, "on the disk; no file is left there");
    add_size(aio, "--size", aio_.bytes, 1 << 20, "of the file, such as 4GiB");

    CLI::App* update = add("optimizer", "measure the fused AdamW update", "bench optimizer --gpu 0",
                           [this] { return BenchOptimizer(optimizer_, profile_); });
    update->add_option("--elements", optimizer_.elements, "of the parameter")
        ->check(CLI::Range(int64_t{1}, int64_t{1} << 36).description(""));
    CLI::Option* gpu = update->add_option("--gpu", optimizer_.gpu, "its number; default: the CPU");
    update->add_option("--ranks", optimizer_.ranks, "takes the processors of one of this many")
        ->check(CLI::Range(1, 256))
        ->excludes(gpu);
    update->add_option("--driver", optimizer_.driver, "NVIDIA's library")->needs(gpu);
  }

  CLI::App app_{"Shardline's tools", "shardline"};
  Action chosen_;
  int bad_argument_ = kBadInput;
  bool json_ = false;
  bool train_ = false;
  std::string path_;
  std::string profile_ = "shardline-profile.json";
  DoctorOptions doctor_;
  CommOptions comm_;
  AioOptions aio_;
  OptimizerOptions optimizer_;
};

}  // namespace
}  // namespace shardline::cli

int main(int count, char** arguments) {
  try {
    return shardline::cli::CommandLine().Run(count, arguments);
  } catch (const std::exception& error) {
    return shardline::cli::Fail(error.what(), shardline::cli::kFailed);
  }
}
