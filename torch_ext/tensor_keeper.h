#ifndef SHARDLINE_TORCH_EXT_TENSOR_KEEPER_H_
#define SHARDLINE_TORCH_EXT_TENSOR_KEEPER_H_

#include <algorithm>
#include <bit>
#include <cstdint>
#include <iterator>
#include <memory>
#include <vector>

#include "core/device/buffer.h"
#include "pybind11/pybind11.h"

namespace shardline {

// Keeps tensors alive for threads that must never take the GIL, as dropping a tensor would. All
// calls need the GIL.
class TensorKeeper {
 public:
  TensorKeeper() = default;
  TensorKeeper(const TensorKeeper&) = delete;
  TensorKeeper& operator=(const TensorKeeper&) = delete;

  // What the kernel may still touch is never freed.
  ~TensorKeeper() {
    for (Entry& entry : entries_) {
      if (!entry.buffer.expired()) entry.tensor.release();
    }
  }

  // `tensor` is contiguous.
  Buffer Keep(const pybind11::object& tensor) {
    void* data = std::bit_cast<void*>(tensor.attr("data_ptr")().cast<uintptr_t>());
    const auto bytes = tensor.attr("nbytes").cast<int64_t>();
    const auto token = std::make_shared<char>();
    entries_.push_back({token, tensor});
    return {data, bytes, token};
  }

  // Drops the tensors whose buffers are gone.
  void Collect() {
    const auto ended = std::ranges::partition(
        entries_, [](const Entry& entry) { return !entry.buffer.expired(); });
    // Dropping one may let another thread in, so that comes last.
    const std::vector<Entry> dropped(std::make_move_iterator(ended.begin()),
                                     std::make_move_iterator(ended.end()));
    entries_.erase(ended.begin(), ended.end());
  }

 private:
  struct Entry {
    std::weak_ptr<char> buffer;
    pybind11::object tensor;
  };

  std::vector<Entry> entries_;
};

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_TENSOR_KEEPER_H_
