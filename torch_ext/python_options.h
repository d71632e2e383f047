#ifndef SHARDLINE_TORCH_EXT_PYTHON_OPTIONS_H_
#define SHARDLINE_TORCH_EXT_PYTHON_OPTIONS_H_

#include <stdexcept>
#include <string>

#include "google/protobuf/text_format.h"

namespace shardline {

// Options come from Python in Protobuf's text format.
template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  if (!google::protobuf::TextFormat::ParseFromString(text, &message)) {
    throw std::invalid_argument("cannot parse the options " + text);
  }
  return message;
}

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_PYTHON_OPTIONS_H_
