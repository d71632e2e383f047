#ifndef SHARDLINE_TORCH_EXT_STABLE_ABI_H_
#define SHARDLINE_TORCH_EXT_STABLE_ABI_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/device/buffer.h"
#include "core/kernels/dtype.h"
#include "dlpack/dlpack.h"

// What the graph ops need of torch's stable C ABI, as of release 2.10. It is looked up at run time,
// so the build needs neither torch's headers nor its library. All of it throws if torch fails.

namespace shardline::stable {

// A StableIValue. A kernel owns its arguments, and leaves its results at the start of the stack.
using Value = uint64_t;
using Kernel = void (*)(Value* stack, uint64_t arguments, uint64_t results);

// torch's code for one of the types that parameters have.
int32_t CodeOf(DType dtype);

// A shared reference to one of torch's tensors, or to none.
class Tensor {
 public:
  Tensor() = default;
  // Takes over an argument.
  explicit Tensor(Value value);
  static std::vector<Tensor> ListOf(Value value);

  // A new tensor from torch's allocator, with undefined values. `dtype` is torch's code.
  static Tensor Empty(std::span<const int64_t> sizes, int32_t dtype, DLDevice device);
  // Flat, and does not own `data`.
  static Tensor Over(void* data, int64_t numel, int32_t dtype, DLDevice device);
  // An int64 on the CPU whose elements all are `number`, in 8 bytes.
  static Tensor Repeating(int64_t number, std::span<const int64_t> sizes);

  explicit operator bool() const { return handle_ != nullptr; }
  // For a result.
  Value Share() const;
  // A copy from torch's allocator, made on torch's current stream.
  Tensor Clone() const;

  // These read the tensor's properties, so there must be a tensor.
  char* data() const;
  int64_t numel() const;
  std::vector<int64_t> sizes() const;
  int32_t dtype() const;
  bool is_on(DLDevice device) const;
  bool is_host_int64() const;
  // Keeps the tensor alive. Throws unless it is contiguous and on `device`.
  Buffer Memory(DLDevice device) const;

 private:
  std::shared_ptr<void> handle_;
};

struct Op {
  const char* name;
  const char* signature;
  Kernel kernel;
};

// Defines the ops for every device, for the life of the process. torch must be loaded.
void DefineOps(const char* library, std::span<const Op> ops);

// Throws torch's own exception, which our runtime library never sees. No object of ours that has a
// destructor may be on the stack.
void RaiseInTorch(const char* message);

}  // namespace shardline::stable

#endif  // SHARDLINE_TORCH_EXT_STABLE_ABI_H_
