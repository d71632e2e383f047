#include <algorithm>
#include <bit>
#include <cerrno>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "aio/cufile_api.h"
#include "aio/disk_error.h"
#include "aio/future.h"
#include "aio/io.h"
#include "aio/pinned_memory.h"
#include "core/base/wait_hook.h"
#include "pybind11/stl.h"
#include "torch_ext/aio_gpu.h"
#include "torch_ext/bindings.h"
#include "torch_ext/dlpack.h"
#include "torch_ext/handle.h"
#include "torch_ext/python_errors.h"
#include "torch_ext/python_options.h"
#include "torch_ext/tensor_keeper.h"

namespace shardline {
namespace {

namespace py = pybind11;

// Unlike gil_scoped_release it lets Python end a daemon thread at exit. `call` must not throw.
template <typename Call>
auto WithoutGil(const Call& call) {
  PyThreadState* state = PyEval_SaveThread();
  auto result = call();
  PyEval_RestoreThread(state);
  return result;
}

// A path in it need not be UTF-8.
py::object Text(std::string_view bytes) {
  return py::reinterpret_steal<py::object>(
      // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size follows.
      PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "backslashreplace"));
}

py::list Texts(const std::vector<std::string>& all) {
  py::list texts;
  for (const std::string& bytes : all) texts.append(Text(bytes));
  return texts;
}

// A disk's failure becomes the OSError of its errno.
void Check(const absl::Status& status) {
  int error = ErrnoOf(status);
  if (absl::IsDeadlineExceeded(status)) error = ETIMEDOUT;
  if (absl::IsDataLoss(status)) error = ENODATA;
  if (error == 0) return Unwrap(status);
  py::set_error(PyExc_OSError, py::make_tuple(error, Text(status.message())));
  throw py::error_already_set();
}

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// The loans outlive the threads that use them.
template <typename T>
struct WithTensors {
  explicit WithTensors(std::shared_ptr<T> given) : object(std::move(given)) {}

  TensorKeeper tensors;
  Handle<T> object;
};

struct PythonFile {
  std::shared_ptr<File> file;
};

struct PythonRequest {
  EventPtr event;
};

File::Mode ModeOf(bool writes) { return writes ? File::Mode::kWrite : File::Mode::kRead; }

py::capsule AllocateFor(const WithTensors<Io>& self, int64_t bytes, const WithTensors<GpuIo>* gpu) {
  const std::shared_ptr<Io>& io = self.object.get();
  Device* device = gpu == nullptr ? nullptr : &gpu->object->device();
  return ToDlpack(
      Unwrap(WithoutGil([&] { return AllocateRegistered(io, device, bytes, "a locked tensor"); })),
      kHostDevice);
}

void DefineIo(py::module_& module) {
  using Self = WithTensors<Io>;
  py::class_<Self>(module, "Io")
      .def(py::init([](const std::string& options) {
        return std::make_unique<Self>(Check(Io::Create(Parse<IoOptions>(options))));
      }))
      .def("open",
           [](const Self& self, const std::string& path, bool writes) {
             Io& io = *self.object.get();
             return PythonFile{Check(WithoutGil([&] { return io.Open(path, ModeOf(writes)); }))};
           })
      .def("reopen",
           [](const Self& self, int fd, bool writes) {
             Io& io = *self.object.get();
             return PythonFile{Check(WithoutGil([&] { return io.Reopen(fd, ModeOf(writes)); }))};
           })
      .def("move",
           [](Self& self, bool writes, const PythonFile& file, int64_t offset,
              const py::object& tensor) {
             const auto method = writes ? &Io::Write : &Io::Read;
             Io& io = *self.object.get();
             return PythonRequest{(io.*method)(file.file, offset, self.tensors.Keep(tensor))};
           })
      .def("sync",
           [](const Self& self, const PythonFile& file) {
             return PythonRequest{self.object->Sync(file.file)};
           })
      .def("allocate", AllocateFor)
      .def("collect", [](Self& self) { self.tensors.Collect(); })
      .def("take_notices", [](const Self& self) { return Texts(self.object->TakeNotices()); });
}

void DefineGpuIo(py::module_& module) {
  using Self = WithTensors<GpuIo>;
  const auto after = [](const Self& self, uintptr_t stream, const auto& submit) {
    GpuIo& gpu = *self.object.get();
    return PythonRequest{
        WithoutGil([&] { return gpu.After(std::bit_cast<CUstream>(stream), submit); })};
  };
  py::class_<Self>(module, "GpuIo")
      .def(py::init([](const WithTensors<Io>& host, const std::string& driver, int index,
                       const std::optional<std::string>& cufile) {
        const std::shared_ptr<Io>& io = host.object.get();
        return std::make_unique<Self>(
            Unwrap(WithoutGil([&] { return GpuIo::Create(io, driver, index, cufile); })));
      }))
      .def("move",
           [after](Self& self, bool writes, const PythonFile& file, int64_t offset,
                   const py::object& tensor, uintptr_t stream) {
             const auto method = writes ? &DeviceIo::Write : &DeviceIo::Read;
             Buffer memory = self.tensors.Keep(tensor);
             return after(self, stream, [&](DeviceIo& io) {
               return (io.*method)(file.file, offset, std::move(memory));
             });
           })
      .def("sync",
           [after](const Self& self, const PythonFile& file, uintptr_t stream) {
             return after(self, stream, [&](DeviceIo& io) { return io.Sync(file.file); });
           })
      .def("pin",
           [](Self& self, const py::object& tensor) {
             CuFile* cufile = self.object->cufile();
             if (cufile == nullptr) return false;
             const Buffer memory = self.tensors.Keep(tensor);
             Unwrap(WithoutGil([&] { return cufile->Register(memory); }));
             return true;
           })
      .def("unpin",
           [](const Self& self, uintptr_t address) {
             CuFile* cufile = self.object->cufile();
             const auto unpin = [&] { return cufile->Unregister(std::bit_cast<void*>(address)); };
             return cufile != nullptr && Unwrap(WithoutGil(unpin));
           })
      .def("collect", [](Self& self) { self.tensors.Collect(); })
      .def("take_notices", [](const Self& self) { return Texts(self.object->TakeNotices()); });
}

}  // namespace

void DefineAio(py::module_& module) {
  py::class_<PythonFile>(module, "IoFile").def("identity", [](const PythonFile& self) {
    return self.file->identity();
  });
  py::class_<PythonRequest>(module, "IoRequest")
      .def("wait",
           [](const PythonRequest& self, double seconds) {
             const auto& future = dynamic_cast<const Future&>(*self.event);
             const absl::Duration nap = std::min(absl::Seconds(seconds), WaitHook::kNap);
             return future.Reached() || WithoutGil([&] { return future.Await(nap); });
           })
      .def("check", [](const PythonRequest& self) { Check(self.event->Synchronize()); });
  module.def("has_cufile", [](const std::string& library) { return LoadCuFileApi(library).ok(); });
  DefineIo(module);
  DefineGpuIo(module);
}

}  // namespace shardline
