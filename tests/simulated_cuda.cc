// Gives torch's CPU build the device type "cuda", on the simulated GPU. See simulated_cuda.py.
//
// Its memory is the host's. An operator takes its turn on the current stream, where the race
// detector sees what it reads and writes, and then runs the CPU's kernel on aliases of its tensors.
// There are two devices, and the process may use only the second: the first is another rank's.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "tests/simulated_streams.h"

namespace shardline {
namespace {

constexpr c10::DeviceIndex kOwnIndex = 1;
const c10::Device kOwn(c10::kCUDA, kOwnIndex);

// As in CUDA, each thread starts on the first device and on the default stream.
thread_local c10::DeviceIndex thread_device = 0;
thread_local void* thread_stream = nullptr;

void* HandleOf(const c10::Stream& stream) { return reinterpret_cast<void*>(stream.id()); }

c10::Stream StreamOf(c10::Device device, void* handle) {
  if (!device.has_index()) device.set_index(thread_device);
  return c10::Stream(c10::Stream::UNSAFE, device, reinterpret_cast<c10::StreamId>(handle));
}

void RequireOwn(std::optional<c10::Device> device) {
  const int index = device && device->has_index() ? device->index() : thread_device;
  TORCH_CHECK(index == kOwnIndex, "cuda:", index, " is another rank's GPU");
}

// Like torch's, it gives freed memory at once to later work on the stream that it was made for.
class CachingAllocator final : public c10::Allocator {
 public:
  static CachingAllocator& Get() {
    static auto* allocator = new CachingAllocator();
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, kOwn};
    const int64_t size = (bytes + 511) / 512 * 512;
    const std::lock_guard lock(mutex_);
    TORCH_CHECK_WITH(OutOfMemoryError, size <= capacity - allocated,
                     "CUDA out of memory. Tried to allocate ", size, " bytes");
    Block* block = nullptr;
    if (auto cached = free_.extract({thread_stream, size})) {
      block = cached.mapped();
    } else {
      TORCH_CHECK(size <= kAddresses - used_, "the simulated GPU has run out of addresses");
      block = new Block{addresses_ + used_, size, thread_stream};
      used_ += size;
      std::memset(block->data, 0xFF, size);  // NaN in every format.
    }
    peak = std::max<int64_t>(peak, allocated += size);
    return {block->data, block, &Free, kOwn};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  // As in torch, it does nothing for memory from elsewhere.
  static void RecordStream(const c10::DataPtr& memory, void* stream) {
    if (memory.get_deleter() != &Free) return;
    auto* block = static_cast<Block*>(memory.get_context());
    if (stream != block->stream) block->shared = true;
  }

  std::atomic<int64_t> capacity = int64_t{1} << 30;
  std::atomic<int64_t> allocated = 0;
  std::atomic<int64_t> peak = 0;

 private:
  static constexpr int64_t kAddresses = int64_t{16} << 30;

  struct Block {
    char* data;
    int64_t size;
    void* stream;
    std::atomic<bool> shared = false;  // With another stream. Then it is never used again.
  };

  static void Free(void* context) {
    auto* block = static_cast<Block*>(context);
    CachingAllocator& self = Get();
    const std::lock_guard lock(self.mutex_);
    self.allocated -= block->size;
    if (!block->shared) self.free_.insert({{block->stream, block->size}, block});
  }

  std::mutex mutex_;
  // Not from the heap, where the race detector remembers what earlier owners did.
  char* const addresses_ =
      static_cast<char*>(mmap(nullptr, kAddresses, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  int64_t used_ = 0;
  std::multimap<std::pair<void*, int64_t>, Block*> free_;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return kOwnIndex + 1; }
  c10::Device getDevice() const override { return {c10::kCUDA, thread_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) thread_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    const c10::Stream first = getDefaultStream(device);
    return first.device() == kOwn ? StreamOf(kOwn, thread_stream) : first;
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return StreamOf(device, nullptr);
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    RequireOwn(device);
    const std::lock_guard lock(mutex_);
    return StreamOf(kOwn, streams_.emplace_back(SimulatedStream()));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    static const c10::Stream kPooled = getNewStream(device, 0);
    return kPooled;
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = getStream(stream.device());
    if (stream.device() == kOwn) thread_stream = HandleOf(stream);
    return before;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    RequireOwn(stream.device());
    SimulateSynchronize(HandleOf(stream));
  }
  // Of the engine's streams it knows nothing, so it orders less than CUDA does.
  void synchronizeDevice(c10::DeviceIndex index) const override {
    RequireOwn(c10::Device(c10::kCUDA, index));
    const std::lock_guard lock(mutex_);
    for (void* stream : streams_) SimulateSynchronize(stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = SimulatedEvent();
    SimulateRecord(*event, HandleOf(stream));
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) SimulateWait(HandleOf(stream), event);
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || SimulatedReached(event);
  }
  void synchronizeEvent(void* event) const override {
    while (!queryEvent(event)) std::this_thread::yield();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    if (event != nullptr) SimulateDestroyEvent(event);
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    CachingAllocator::RecordStream(memory, HandleOf(stream));
  }

 private:
  mutable std::mutex mutex_;
  mutable std::vector<void*> streams_ = {nullptr};
};

// The CPU's algorithm, with a state of its own.
struct Generator final : at::CPUGeneratorImpl {
  Generator() {
    device_ = kOwn;
    key_set_ = c10::DispatchKeySet(c10::DispatchKey::CUDA);
  }
};

at::Generator& DefaultGenerator() {
  static auto* generator = new at::Generator(at::make_generator<Generator>());
  return *generator;
}

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return index == kOwnIndex; }
  c10::DeviceIndex deviceCount() const override { return kOwnIndex + 1; }
  c10::DeviceIndex getCurrentDevice() const override { return thread_device; }
  c10::Device getDeviceFromPtr(void* /*data*/) const override { return kOwn; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &CachingAllocator::Get(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return DefaultGenerator();
  }
  // The first is the default one, to which Python has no other way.
  at::Generator getNewGenerator(c10::DeviceIndex /*index*/) const override {
    static std::atomic<bool> given = false;
    return given.exchange(true) ? at::make_generator<Generator>() : DefaultGenerator();
  }
};

at::Tensor EmptyStrided(c10::IntArrayRef size, c10::IntArrayRef stride,
                        std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> /*layout*/,
                        std::optional<c10::Device> device, std::optional<bool> /*pinned*/) {
  RequireOwn(device);
  return at::detail::empty_strided_generic(size, stride, &CachingAllocator::Get(),
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

at::Tensor Empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<c10::MemoryFormat> format) {
  RequireOwn(device);
  return at::detail::empty_generic(size, &CachingAllocator::Get(),
                                   c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor& SetToNothing(at::Tensor& self) { return self.set_(self.new_empty({0})); }

void RecordStream(at::Tensor& self, c10::Stream stream) {
  CachingAllocator::RecordStream(self.storage().data_ptr(), HandleOf(stream));
}

// From its first element to its last.
SimulatedAccess AccessTo(const at::Tensor& tensor, bool writes) {
  const size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  return {tensor.const_data_ptr(), static_cast<int64_t>(bytes), writes};
}

// One call of an operator, by the CPU's kernel.
class HostCall {
 public:
  explicit HostCall(const c10::OperatorHandle& op) : op_(op), name_(op.schema().name()) {}

  void Run(torch::jit::Stack& stack) {
    const c10::FunctionSchema& schema = op_.schema();
    c10::IValue* value = &stack.back() + 1 - schema.arguments().size();
    for (const c10::Argument& argument : schema.arguments()) ToHost(argument, *value++);
    const bool waits = WaitsForResult(stack);
    SimulateWork(thread_stream, name_.c_str(), accesses_.data(), accesses_.size());

    const bool random = op_.hasTag(at::Tag::nondeterministic_seeded);
    if (random) SwapGenerators();
    const auto undo = c10::make_scope_exit([&] { random ? SwapGenerators() : void(); });
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);

    for (const auto& [alias, tensor] : written_) {
      if (alias.sizes() == tensor.sizes() && alias.const_data_ptr() == tensor.const_data_ptr()) {
        continue;
      }
      tensor.resize_(alias.sizes());  // The kernel has resized an `out`.
      Upload(alias, tensor);
    }
    for (size_t i = stack.size() - schema.returns().size(); i < stack.size(); ++i) {
      Map(stack[i], [&](const at::Tensor& result) { return ToDevice(result); });
    }
    if (waits) SimulateSynchronize(thread_stream);
  }

 private:
  // Replaces each tensor in `value`.
  static void Map(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> change) {
    if (value.isTensor() && value.toTensor().defined()) {
      value = change(value.toTensor());
    } else if (value.isList()) {
      c10::impl::GenericList items(value.toList().elementType());
      for (c10::IValue item : value.toListRef()) {
        Map(item, change);
        items.push_back(std::move(item));
      }
      value = std::move(items);
    }
  }

  void ToHost(const c10::Argument& argument, c10::IValue& value) {
    if (value.isDevice()) value = c10::Device(c10::kCPU);
    if (value.isGenerator()) {
      generator_ = value.toGenerator();
      TORCH_CHECK(generator_.device().is_cuda(), "Expected a 'cuda' device type for generator");
      value = c10::IValue();
    }
    const bool writes = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    // CUDA takes from the host what it copies, a list of indices, and a single number to read.
    const bool crosses = name_ == "aten::copy_" || (value.isList() && argument.name() == "indices");
    const bool may_be_number = value.isTensor() && !writes;
    Map(value, [&](const at::Tensor& tensor) {
      if (tensor.is_cuda()) return AliasOf(tensor, writes);
      TORCH_CHECK(crosses || (may_be_number && tensor.dim() == 0),
                  "Expected all tensors to be on the same device, but ", name_, " got `",
                  argument.name(), "` on ", tensor.device(), " and others on ", kOwn);
      crossed_ |= crosses;
      return tensor;
    });
  }

  at::Tensor AliasOf(const at::Tensor& tensor, bool writes) {
    RequireOwn(tensor.device());
    const SimulatedAccess access = accesses_.emplace_back(AccessTo(tensor, writes));
    c10::Storage memory({}, access.bytes, {const_cast<void*>(access.data), c10::kCPU},
                        c10::GetCPUAllocator(), /*resizable=*/true);
    const at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
        std::move(memory), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
    alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    if (writes) written_.emplace_back(alias, tensor);
    return alias;
  }

  at::Tensor ToDevice(const at::Tensor& result) {
    for (const auto& [alias, tensor] : written_) {
      if (result.is_same(alias)) return tensor;
    }
    if (name_ == "aten::copy_") return result;
    const at::Tensor tensor =
        EmptyStrided(result.sizes(), result.strides(), result.scalar_type(), {}, kOwn, {});
    Upload(result, tensor);
    return tensor;
  }

  void Upload(const at::Tensor& from, const at::Tensor& to) {
    const SimulatedAccess access = AccessTo(to, /*writes=*/true);
    SimulateWork(thread_stream, name_.c_str(), &access, 1);
    HostCall(op_).AliasOf(to, /*writes=*/true).copy_(from);
  }

  // Whether CUDA would make the host wait for the stream.
  bool WaitsForResult(const torch::jit::Stack& stack) const {
    if (name_ == "aten::copy_") return crossed_ && !stack.back().toBool();  // `non_blocking`.
    return crossed_ || op_.hasTag(at::Tag::data_dependent_output) ||
           (op_.hasTag(at::Tag::dynamic_output_shape) && name_ != "aten::index");
  }

  // The CPU's kernels draw from the CPU's default generator.
  void SwapGenerators() {
    at::Generator host = at::detail::getDefaultCPUGenerator();
    const at::Tensor state = host.get_state();
    host.set_state(generator_.get_state());
    generator_.set_state(state);
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  at::Generator generator_ = DefaultGenerator();
  std::vector<SimulatedAccess> accesses_;
  std::vector<std::pair<at::Tensor, at::Tensor>> written_;
  bool crossed_ = false;
};

void RunOnHost(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const c10::AliasInfo* result =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  const std::string& name = schema.name();
  // These touch no element, and their kernels serve any device.
  if ((result != nullptr && !result->isWrite()) || name == "aten::set_" ||
      name == "aten::resize_" || name == "aten::is_set_to") {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  } else {
    HostCall(op).Run(*stack);
  }
}

}  // namespace

extern "C" {

// For the rest of the process's life.
void InstallDevice() {
  // torch chose its hooks when it was imported, and has no way to choose again.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard());
  c10::SetAllocator(c10::kCUDA, &CachingAllocator::Get());

  const auto library = [](const char* name) {
    return new torch::Library(torch::Library::IMPL, name, c10::DispatchKey::CUDA, __FILE__, 0);
  };
  library("_")->fallback(torch::CppFunction::makeFromBoxedFunction<&RunOnHost>());
  torch::Library& aten = *library("aten");
  aten.impl("copy_", torch::CppFunction::makeFromBoxedFunction<&RunOnHost>());
  aten.impl("empty.memory_format", &Empty);
  aten.impl("empty_strided", &EmptyStrided);
  aten.impl("record_stream", &RecordStream);
  aten.impl("set_", &SetToNothing);
}

int64_t AllocatedBytes() { return CachingAllocator::Get().allocated; }
int64_t PeakBytes() { return CachingAllocator::Get().peak; }
void ResetPeak() { CachingAllocator::Get().peak = AllocatedBytes(); }
int64_t Capacity() { return CachingAllocator::Get().capacity; }
void SetCapacity(int64_t bytes) { CachingAllocator::Get().capacity = bytes; }

}  // extern "C"

}  // namespace shardline
