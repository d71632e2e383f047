// Python's view of zero/tiers/swap_file.h, for tensors that the engine does not hold.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "comm/shm/connection.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "core/device/host_memory.h"
#include "torch_ext/bindings.h"
#include "torch_ext/dlpack.h"
#include "torch_ext/handle.h"
#include "torch_ext/python_errors.h"
#include "torch_ext/python_options.h"
#include "zero/tiers/swap_file.h"

namespace shardline {
namespace {

namespace py = pybind11;

constexpr int64_t kSwapBlockBytes = kMiB;
constexpr int64_t kSwapStagingBytes = 8 * kSwapBlockBytes;

// Arrays of bytes in a swap file, by number. They pass through a buffer that the disk can reach,
// so the caller's memory needs no alignment. Thread-safe.
class SwapStore {
 public:
  SwapStore(std::unique_ptr<Io> io, std::unique_ptr<SwapFile> file, Buffer staging)
      : io_(std::move(io)), file_(std::move(file)), staging_(std::move(staging)) {}

  absl::StatusOr<int64_t> Add(const std::string& label, int64_t bytes) {
    const absl::MutexLock lock(&mutex_);
    SHARDLINE_ASSIGN_OR_RETURN(auto region, file_->Add(label, bytes));
    regions_.emplace(count_, std::move(region));
    return count_++;
  }

  absl::Status Drop(int64_t number) {
    const absl::MutexLock lock(&mutex_);
    const auto node = regions_.extract(number);
    return node.empty() ? absl::OkStatus() : file_->Discard(*node.mapped());
  }

  absl::Status Move(bool writes, int64_t number, const Buffer& memory) {
    const absl::MutexLock lock(&mutex_);
    const auto found = regions_.find(number);
    if (found == regions_.end() || found->second->bytes != memory.size()) {
      return absl::InvalidArgumentError(
          absl::StrCat("the swap file has no array ", number, " of ", memory.size(), " bytes"));
    }
    for (int64_t begin = 0; begin < memory.size(); begin += kSwapStagingBytes) {
      const int64_t bytes = std::min(kSwapStagingBytes, memory.size() - begin);
      const SwapFile::Transfer transfer = {found->second.get(), begin, bytes, staging_};
      if (writes) {
        std::memcpy(staging_.data(), memory.data() + begin, bytes);
        SHARDLINE_RETURN_IF_ERROR(file_->Write({&transfer, 1}));
      } else {
        SHARDLINE_RETURN_IF_ERROR(file_->Read({&transfer, 1}));
        std::memcpy(memory.data() + begin, staging_.data(), bytes);
      }
    }
    return absl::OkStatus();
  }

 private:
  const std::unique_ptr<Io> io_;
  const std::unique_ptr<SwapFile> file_;
  const Buffer staging_;
  absl::Mutex mutex_;
  int64_t count_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<int64_t, std::unique_ptr<SwapFile::Region>> regions_ ABSL_GUARDED_BY(mutex_);
};

using PySwapStore = Handle<SwapStore>;

// The store may outlive the connection. Until then, its errors fail all ranks.
PySwapStore OpenSwapStore(const Handle<Connection>& handle, const std::string& directory,
                          const std::string& io_options) {
  const Topology& topology = handle->topology();
  const int job_rank = topology.job_rank(topology.rank());
  const FailGroup fail = [weak = std::weak_ptr(handle.get())](const absl::Status& cause) {
    const std::shared_ptr<Connection> connection = weak.lock();
    return connection == nullptr ? cause : connection->Fail(cause);
  };
  const auto create = [&] {
    const py::gil_scoped_release no_gil;
    std::unique_ptr<Io> io = Unwrap(Io::Create(Parse<IoOptions>(io_options)));
    auto file = Unwrap(SwapFile::Create(*io, directory, job_rank, kSwapBlockBytes, fail));
    Buffer staging = Unwrap(MapZeros(kSwapStagingBytes, "the optimizer's transfers to the disk"));
    return std::make_shared<SwapStore>(std::move(io), std::move(file), std::move(staging));
  };
  return PySwapStore(create());
}

template <bool kWrites>
void MoveArray(const PySwapStore& self, int64_t number, const py::capsule& capsule) {
  const Buffer memory = FromDlpack(capsule, kHostDevice);
  const py::gil_scoped_release no_gil;
  Unwrap(self->Move(kWrites, number, memory));
}

int64_t AddArray(const PySwapStore& self, const std::string& label, int64_t bytes) {
  const py::gil_scoped_release no_gil;
  return Unwrap(self->Add(label, bytes));
}

void DropArray(const PySwapStore& self, int64_t number) {
  const py::gil_scoped_release no_gil;
  Unwrap(self->Drop(number));
}

}  // namespace

void DefineSwap(py::module_& module) {
  py::class_<PySwapStore>(module, "SwapStore")
      .def(py::init(&OpenSwapStore))
      .def("add", AddArray)
      .def("drop", DropArray)
      .def("write", MoveArray<true>)
      .def("read", MoveArray<false>);
}

}  // namespace shardline
