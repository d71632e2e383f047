#ifndef SHARDLINE_CORE_DEVICE_BUFFER_H_
#define SHARDLINE_CORE_DEVICE_BUFFER_H_

#include <cstdint>
#include <memory>
#include <utility>

namespace shardline {

// A range of host or device memory. Copies and slices share ownership: the memory lives until
// the last of them is gone. Work on a stream does not keep it alive.
class Buffer {
 public:
  Buffer() = default;
  // `size` counts bytes, and `owner` keeps them alive.
  Buffer(void* data, int64_t size, std::shared_ptr<void> owner)
      : data_(static_cast<char*>(data)), size_(size), owner_(std::move(owner)) {}

  char* data() const { return data_; }
  int64_t size() const { return size_; }
  // Whether it has an owner. One of no bytes may have.
  explicit operator bool() const { return owner_ != nullptr; }

  // The start, as an array of T. The alignment is not checked.
  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data_);
  }

  // A part that shares ownership. The range must lie within this buffer, and is not checked.
  Buffer Slice(int64_t offset, int64_t size) const { return {data_ + offset, size, owner_}; }

  // The same memory. When the last copy of the result is gone, `hook` is called with this buffer.
  template <typename Hook>
  Buffer OnRelease(Hook hook) const {
    auto release = [memory = *this, hook = std::move(hook)](void* /*data*/) mutable {
      hook(std::exchange(memory, {}));
    };
    return {data_, size_, std::shared_ptr<void>(data_, std::move(release))};
  }

 private:
  char* data_ = nullptr;
  int64_t size_ = 0;
  std::shared_ptr<void> owner_;
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_DEVICE_BUFFER_H_
