#ifndef SHARDLINE_AIO_TEST_FILES_H_
#define SHARDLINE_AIO_TEST_FILES_H_

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <string>
#include <string_view>

#include "aio/pinned_memory.h"
#include "core/base/test_matchers.h"
#include "core/device/buffer.h"
#include "gtest/gtest.h"

namespace shardline {

// A new directory, which goes with this object.
class TestDirectory {
 public:
  TestDirectory() : path_(testing::TempDir() + "aio-XXXXXX") {
    EXPECT_NE(mkdtemp(path_.data()), nullptr);
  }
  ~TestDirectory() { std::filesystem::remove_all(path_); }

  const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_;
};

// Seeded bytes that begin `skew` after a page.
inline Buffer Noise(int64_t bytes, int64_t skew = 0, int seed = 0) {
  const Buffer memory = AllocateLocked(bytes + skew + 8, "a test").value().Slice(skew, bytes);
  std::mt19937_64 random(seed);
  for (int64_t at = 0; at < bytes; at += 8) {
    const uint64_t word = random();
    std::memcpy(memory.data() + at, &word, sizeof(word));
  }
  return memory;
}

inline std::string_view BytesOf(const Buffer& memory) {
  return {memory.data(), static_cast<size_t>(memory.size())};
}

// From `offset` to the end, as another program would see it.
inline std::string ContentsOf(const std::string& path, int64_t offset = 0) {
  std::string contents(std::filesystem::file_size(path) - offset, '\0');
  std::ifstream(path).seekg(offset).read(contents.data(), std::ssize(contents));
  return contents;
}

}  // namespace shardline

#endif  // SHARDLINE_AIO_TEST_FILES_H_
