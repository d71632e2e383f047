#ifndef SHARDLINE_COMM_HEALTH_FIXED_TEXT_H_
#define SHARDLINE_COMM_HEALTH_FIXED_TEXT_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <string>
#include <string_view>

namespace shardline {

// The start of `text`, cut between two characters of UTF-8.
inline std::string_view CutToFit(std::string_view text, size_t bytes) {
  if (text.size() <= bytes) return text;
  while (bytes > 0 && (text[bytes] & 0xC0) == 0x80) --bytes;
  return text.substr(0, bytes);
}

// Text in shared memory, which one process may read while another rewrites it. Zeros are empty.
template <size_t kSize>
class ShmText {
 public:
  void Set(std::string_view text) {
    size_t i = 0;
    for (const char c : CutToFit(text, kSize - 1)) characters_[i++].store(c, kOrder);
    characters_[i].store(0, kOrder);
  }

  std::string Get() const {
    std::string text;
    for (const auto& character : characters_) {
      const char c = character.load(kOrder);
      if (c == 0) break;
      text += c;
    }
    return text;
  }

 private:
  static constexpr auto kOrder = std::memory_order_relaxed;

  std::array<std::atomic<char>, kSize> characters_;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_HEALTH_FIXED_TEXT_H_
