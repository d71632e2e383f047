#ifndef SHARDLINE_TORCH_EXT_AIO_LOANS_H_
#define SHARDLINE_TORCH_EXT_AIO_LOANS_H_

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
class Loans {
 public:
  Loans() = default;
  Loans(const Loans&) = delete;
  Loans& operator=(const Loans&) = delete;

  // What the kernel may still touch is never freed.
  ~Loans() {
    for (Loan& loan : loans_) {
      if (!loan.buffer.expired()) loan.tensor.release();
    }
  }

  // `tensor` is contiguous.
  Buffer Lend(const pybind11::object& tensor) {
    void* data = std::bit_cast<void*>(tensor.attr("data_ptr")().cast<uintptr_t>());
    const auto bytes = tensor.attr("nbytes").cast<int64_t>();
    const auto token = std::make_shared<char>();
    loans_.push_back({token, tensor});
    return {data, bytes, token};
  }

  // Drops the tensors whose buffers are gone.
  void Collect() {
    const auto ended =
        std::ranges::partition(loans_, [](const Loan& loan) { return !loan.buffer.expired(); });
    // Dropping one may let another thread in, so that comes last.
    const std::vector<Loan> dropped(std::make_move_iterator(ended.begin()),
                                    std::make_move_iterator(ended.end()));
    loans_.erase(ended.begin(), ended.end());
  }

 private:
  struct Loan {
    std::weak_ptr<char> buffer;
    pybind11::object tensor;
  };

  std::vector<Loan> loans_;
};

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_AIO_LOANS_H_
