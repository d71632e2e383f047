#ifndef SHARDLINE_TOOLS_CLI_REPORT_H_
#define SHARDLINE_TOOLS_CLI_REPORT_H_

#include <chrono>
#include <cstdio>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "nlohmann/json.hpp"

namespace shardline::cli {

using Json = nlohmann::ordered_json;

// What a command has found: for --json, and in words.
struct Report {
  Json facts;
  std::string text;
  int exit_code = 0;
};

class Stopwatch {
 public:
  double Seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

// Says on stderr, every few seconds, how far long work is.
class Progress {
 public:
  explicit Progress(std::string doing) : doing_(std::move(doing)) {}

  void Show(double done, double all) {
    if (shown_.Seconds() < 3) return;
    shown_ = {};
    absl::FPrintF(stderr, "%s: %.0f%%\n", doing_, 100 * done / all);
  }

 private:
  const std::string doing_;
  Stopwatch shown_;
};

}  // namespace shardline::cli

#endif  // SHARDLINE_TOOLS_CLI_REPORT_H_
