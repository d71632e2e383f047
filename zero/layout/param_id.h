#ifndef SHARDLINE_ZERO_LAYOUT_PARAM_ID_H_
#define SHARDLINE_ZERO_LAYOUT_PARAM_ID_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace shardline {

// A parameter's index in EngineOptions.params.
enum class ParamId : int32_t {};

// Converts indices, as Protobuf and Python have them, without checking their range.
template <typename Indices>
std::vector<ParamId> ToIds(const Indices& indices) {
  std::vector<ParamId> ids;
  ids.reserve(indices.size());
  for (const int32_t index : indices) ids.push_back(static_cast<ParamId>(index));
  return ids;
}

// One value for each parameter.
template <typename T>
class PerParam {
 public:
  explicit PerParam(size_t params, const T& value = T()) : values_(params, value) {}

  T& operator[](ParamId id) { return values_[static_cast<size_t>(id)]; }
  const T& operator[](ParamId id) const { return values_[static_cast<size_t>(id)]; }
  std::span<T> all() { return values_; }
  std::span<const T> all() const { return values_; }

 private:
  std::vector<T> values_;
};

// A set of parameters, as bits that ranks can exchange.
class ParamSet {
 public:
  explicit ParamSet(size_t params) : words_((params + 63) / 64) {}

  bool Has(ParamId id) const { return (words_[Word(id)] & Bit(id)) != 0; }
  void Add(ParamId id) { words_[Word(id)] |= Bit(id); }
  void Remove(ParamId id) { words_[Word(id)] &= ~Bit(id); }
  void Clear() { words_.assign(words_.size(), 0); }

  bool empty() const { return std::ranges::count(words_, 0) == std::ssize(words_); }
  bool operator==(const ParamSet&) const = default;

  // In ascending order.
  std::vector<ParamId> Ids() const {
    std::vector<ParamId> ids;
    for (size_t index = 0; index < words_.size() * 64; ++index) {
      if (Has(static_cast<ParamId>(index))) ids.push_back(static_cast<ParamId>(index));
    }
    return ids;
  }

  std::span<uint64_t> words() { return words_; }
  std::span<const uint64_t> words() const { return words_; }

 private:
  static size_t Word(ParamId id) { return static_cast<size_t>(id) / 64; }
  static uint64_t Bit(ParamId id) { return uint64_t{1} << (static_cast<size_t>(id) % 64); }

  std::vector<uint64_t> words_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_LAYOUT_PARAM_ID_H_
