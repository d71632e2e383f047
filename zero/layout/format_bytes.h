#ifndef SHARDLINE_ZERO_LAYOUT_FORMAT_BYTES_H_
#define SHARDLINE_ZERO_LAYOUT_FORMAT_BYTES_H_

#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/base/math.h"

namespace shardline {

// As in "1.5 MiB".
inline std::string FormatBytes(int64_t bytes) {
  const double mib = static_cast<double>(bytes) / kMiB;
  if (mib < 0.1) return absl::StrCat(bytes, " bytes");
  return mib < 1024 ? absl::StrFormat("%.1f MiB", mib) : absl::StrFormat("%.2f GiB", mib / 1024);
}

}  // namespace shardline

#endif  // SHARDLINE_ZERO_LAYOUT_FORMAT_BYTES_H_
