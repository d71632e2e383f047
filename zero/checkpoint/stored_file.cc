#include "zero/checkpoint/stored_file.h"

#include <algorithm>
#include <utility>

#include "core/base/status_macros.h"

namespace shardline {

absl::StatusOr<std::string> ReadStored(StoredFile& file, int64_t offset, int64_t most_bytes) {
  SHARDLINE_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  const int64_t bytes = std::clamp<int64_t>(size - offset, 0, most_bytes);
  // The request may outlast its deadline, so it shares the text.
  const auto text = std::make_shared<std::string>(bytes, '\0');
  SHARDLINE_RETURN_IF_ERROR(file.Read(offset, {text->data(), bytes, text})->Synchronize());
  return std::move(*text);
}

}  // namespace shardline
