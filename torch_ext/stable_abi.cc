#include "torch_ext/stable_abi.h"

#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "absl/strings/str_cat.h"

namespace shardline::stable {
namespace {

constexpr uint64_t kRelease = (uint64_t{2} << 56) | (uint64_t{10} << 48);

void* FindSymbol(const char* name) {
  static void* const kLibrary = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
  void* function = dlsym(kLibrary == nullptr ? RTLD_DEFAULT : kLibrary, name);
  if (function == nullptr) {
    throw std::runtime_error(absl::StrCat("Shardline needs torch 2.10 or later, for ", name));
  }
  return function;
}

template <typename Signature>
class Function;

template <typename Result, typename... Argument>
class Function<Result(Argument...)> {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor)
  Function(const char* name) : name_(name), call_(reinterpret_cast<Pointer>(FindSymbol(name))) {}

  Result operator()(Argument... arguments) const { return call_(arguments...); }
  // For those that return an error code.
  void Run(Argument... arguments) const {
    if (call_(arguments...) != 0) throw std::runtime_error(absl::StrCat("torch failed in ", name_));
  }

 private:
  using Pointer = Result (*)(Argument...);

  const char* name_;
  Pointer call_;
};

template <typename... Argument>
using Call = Function<int32_t(Argument...)>;
using Sizes = const int64_t*;

struct Api {
  Call<const char*, const char*, uint32_t, void**> open_def = "aoti_torch_library_init_fragment";
  Call<const char*, const char*, const char*, uint32_t, void**> open_impl =
      "aoti_torch_library_init_impl";
  Call<void*, const char*> def = "aoti_torch_library_def";
  Call<void*, const char*, Kernel, uint64_t> impl = "torch_library_impl";
  Function<void(bool, const char*, const char*, uint32_t, const char*)> check = "aoti_torch_check";

  Call<void*, size_t*> list_size = "torch_list_size";
  Call<void*, size_t, Value*> list_item = "torch_list_get_item";
  Call<void*> delete_list = "torch_delete_list";

  Call<int64_t, Sizes, Sizes, int32_t, int32_t, int32_t, void**> empty = "aoti_torch_empty_strided";
  Call<void*, int64_t, Sizes, Sizes, int64_t, int32_t, int32_t, int32_t, void**> over =
      "aoti_torch_create_tensor_from_blob";
  Call<void*, void**> share = "aoti_torch_new_tensor_handle";
  Call<void*, void**> clone = "aoti_torch_clone";
  Call<void*> drop = "aoti_torch_delete_tensor_object";

  Call<void*, void**> data = "aoti_torch_get_data_ptr";
  Call<void*, int64_t*> numel = "aoti_torch_get_numel";
  Call<void*, int64_t*> dim = "aoti_torch_get_dim";
  Call<void*, int64_t**> sizes = "aoti_torch_get_sizes";
  Call<void*, int32_t*> dtype = "aoti_torch_get_dtype";
  Call<void*, int32_t*> device_type = "aoti_torch_get_device_type";
  Call<void*, int32_t*> device_index = "aoti_torch_get_device_index";
  Call<void*, bool*> is_contiguous = "aoti_torch_is_contiguous";
  Function<size_t(int32_t)> element_size = "aoti_torch_dtype_element_size";

  int32_t cpu = Call<>("aoti_torch_device_type_cpu")();
  int32_t cuda = Call<>("aoti_torch_device_type_cuda")();
  int32_t int64 = Call<>("aoti_torch_dtype_int64")();
  int32_t float32 = Call<>("aoti_torch_dtype_float32")();
  int32_t bfloat16 = Call<>("aoti_torch_dtype_bfloat16")();
  int32_t float16 = Call<>("aoti_torch_dtype_float16")();

  int32_t TypeOf(DLDevice device) const { return device.device_type == kDLCPU ? cpu : cuda; }
};

const Api& Torch() {
  static const Api kApi;
  return kApi;
}

template <typename T>
T Get(const Call<void*, T*>& getter, const std::shared_ptr<void>& handle) {
  T value = {};
  getter.Run(handle.get(), &value);
  return value;
}

Tensor Strided(std::span<const int64_t> sizes, const std::vector<int64_t>& strides, int32_t dtype,
               DLDevice device) {
  void* handle = nullptr;
  Torch().empty.Run(std::ssize(sizes), sizes.data(), strides.data(), dtype, Torch().TypeOf(device),
                    device.device_id, &handle);
  return Tensor(std::bit_cast<Value>(handle));
}

}  // namespace

int32_t CodeOf(DType dtype) {
  if (dtype == DType::kFloat32) return Torch().float32;
  return dtype == DType::kBFloat16 ? Torch().bfloat16 : Torch().float16;
}

Tensor::Tensor(Value value)
    : handle_(std::bit_cast<void*>(value), [](void* handle) { Torch().drop(handle); }) {}

std::vector<Tensor> Tensor::ListOf(Value value) {
  const std::shared_ptr<void> list(std::bit_cast<void*>(value),
                                   [](void* handle) { Torch().delete_list(handle); });
  std::vector<Tensor> tensors(Get(Torch().list_size, list));
  for (size_t i = 0; i < tensors.size(); ++i) {
    Value item = 0;
    Torch().list_item.Run(list.get(), i, &item);
    tensors[i] = Tensor(item);
  }
  return tensors;
}

Tensor Tensor::Empty(std::span<const int64_t> sizes, int32_t dtype, DLDevice device) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i > 1; --i) {
    strides[i - 2] = strides[i - 1] * std::max<int64_t>(sizes[i - 1], 1);
  }
  return Strided(sizes, strides, dtype, device);
}

Tensor Tensor::Over(void* data, int64_t numel, int32_t dtype, DLDevice device) {
  const int64_t stride = 1;
  void* handle = nullptr;
  Torch().over.Run(data, 1, &numel, &stride, 0, dtype, Torch().TypeOf(device), device.device_id,
                   &handle);
  return Tensor(std::bit_cast<Value>(handle));
}

Tensor Tensor::Repeating(int64_t number, std::span<const int64_t> sizes) {
  Tensor tensor = Strided(sizes, std::vector<int64_t>(sizes.size()), Torch().int64, {kDLCPU, 0});
  if (tensor.numel() > 0) *reinterpret_cast<int64_t*>(tensor.data()) = number;
  return tensor;
}

Value Tensor::Share() const { return std::bit_cast<Value>(Get(Torch().share, handle_)); }

Tensor Tensor::Clone() const { return Tensor(std::bit_cast<Value>(Get(Torch().clone, handle_))); }

char* Tensor::data() const { return static_cast<char*>(Get(Torch().data, handle_)); }
int64_t Tensor::numel() const { return Get(Torch().numel, handle_); }
int32_t Tensor::dtype() const { return Get(Torch().dtype, handle_); }

std::vector<int64_t> Tensor::sizes() const {
  const int64_t* first = Get(Torch().sizes, handle_);
  return {first, first + Get(Torch().dim, handle_)};
}

bool Tensor::is_on(DLDevice device) const {
  return Get(Torch().device_type, handle_) == Torch().TypeOf(device) &&
         (device.device_type == kDLCPU || Get(Torch().device_index, handle_) == device.device_id);
}

bool Tensor::is_host_int64() const { return dtype() == Torch().int64 && is_on({kDLCPU, 0}); }

Buffer Tensor::Memory(DLDevice device) const {
  if (!is_on(device) || !Get(Torch().is_contiguous, handle_)) {
    throw std::invalid_argument("the tensor must be contiguous, and on the engine's device");
  }
  return {data(), numel() * static_cast<int64_t>(Torch().element_size(dtype())), handle_};
}

void DefineOps(const char* library, std::span<const Op> ops) {
  void* definitions = nullptr;
  void* kernels = nullptr;
  Torch().open_def.Run(library, __FILE__, __LINE__, &definitions);
  Torch().open_impl.Run(library, "CompositeExplicitAutograd", __FILE__, __LINE__, &kernels);
  for (const Op& op : ops) {
    Torch().def.Run(definitions, absl::StrCat(op.name, op.signature).c_str());
    Torch().impl.Run(kernels, op.name, op.kernel, kRelease);
  }
}

void RaiseInTorch(const char* message) {
  Torch().check(false, "shardline", __FILE__, __LINE__, message);
}

}  // namespace shardline::stable
