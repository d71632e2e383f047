#include "aio/disk_error.h"

#include <cerrno>
#include <system_error>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace shardline {
namespace {

constexpr std::string_view kErrnoPayload = "shardline/errno";

}  // namespace

std::string DescribeErrno(int error) { return std::generic_category().message(error); }

absl::Status DiskError(std::string_view action, int error) {
  absl::Status status(error == ENOENT ? absl::StatusCode::kNotFound : absl::StatusCode::kInternal,
                      absl::StrCat("cannot ", action, ": ", DescribeErrno(error)));
  status.SetPayload(kErrnoPayload, absl::Cord(absl::StrCat(error)));
  return status;
}

absl::Status EndOfFileError(std::string_view action, int64_t offset) {
  return absl::DataLossError(
      absl::StrCat("cannot ", action, ": the file ends at or before byte ", offset));
}

int ErrnoOf(const absl::Status& status) {
  const auto payload = status.GetPayload(kErrnoPayload);
  int error = 0;
  return payload.has_value() && absl::SimpleAtoi(std::string(*payload), &error) ? error : 0;
}

}  // namespace shardline
