#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "comm/collective/exchange.h"
#include "comm/hosts/checked_channel.h"
#include "pybind11/stl.h"
#include "torch_ext/bindings.h"
#include "torch_ext/call_mark.h"
#include "torch_ext/dlpack.h"
#include "torch_ext/engine_handle.h"
#include "torch_ext/handle.h"
#include "torch_ext/interruptible.h"
#include "torch_ext/python_errors.h"
#include "torch_ext/python_options.h"
#include "zero/weights/init_store.h"

namespace shardline {
namespace {

namespace py = pybind11;

// An InitStore for any of Python's threads. Calls run one at a time, without the GIL.
class LockedInitStore {
 public:
  LockedInitStore(std::shared_ptr<Connection> connection, std::unique_ptr<InitStore> store)
      : connection_(std::move(connection)), store_(std::move(store)) {}

  // As EngineHandle::Run.
  template <typename Call>
  auto Run(const Call& call) {
    const uint64_t thread = PyThread_get_thread_ident();
    if (CallOf(thread) != 0)
      throw std::runtime_error("a signal handler cannot use weights whose use it has interrupted");
    const py::gil_scoped_release no_gil;
    const absl::MutexLock lock(&mutex_);
    const auto inside = mark_.Enter(thread);
    DropPending();
    InitStore& store = *store_;
    return Unwrap(Interruptible(*connection_, /*may_compute=*/true).Run([&] {
      return ResultOf(call, store);
    }));
  }

  // The garbage collector calls it, perhaps on a thread that a call is waiting for. So it never
  // waits, and leaves the rest to the next call.
  void Drop(int64_t number) {
    const py::gil_scoped_release no_gil;
    {
      const absl::MutexLock lock(&dropped_mutex_);
      dropped_.push_back(number);
    }
    if (mutex_.TryLock()) {
      DropPending();
      mutex_.Unlock();
    }
  }

  // The number of the call that this Python thread is in, or 0.
  int64_t CallOf(uint64_t thread) const { return mark_.CallOf(thread); }

 private:
  void DropPending() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::vector<int64_t> numbers;
    {
      const absl::MutexLock lock(&dropped_mutex_);
      numbers.swap(dropped_);
    }
    // An error has failed the connection, so the next collective reports it.
    for (const int64_t number : numbers) store_->Drop(number).IgnoreError();
  }

  const std::shared_ptr<Connection> connection_;
  CallMark mark_;
  absl::Mutex mutex_;
  const std::unique_ptr<InitStore> store_ ABSL_PT_GUARDED_BY(mutex_);
  absl::Mutex dropped_mutex_;
  std::vector<int64_t> dropped_ ABSL_GUARDED_BY(dropped_mutex_);
};

using PyInitStore = Handle<LockedInitStore>;

PyInitStore Create(const Handle<Connection>& handle, const std::optional<std::string>& directory,
                   const std::string& io_options) {
  const std::shared_ptr<Connection>& connection = handle.get();
  const auto create = [&] {
    const py::gil_scoped_release no_gil;
    const FailGroup fail = std::bind_front(&Connection::Fail, connection);
    std::unique_ptr<Channel> channel = Unwrap(OpenChannel(connection, kGatherLane));
    InitStore::Disk disk;
    if (directory.has_value()) {
      auto io = Io::Create(Parse<IoOptions>(io_options));
      if (!io.ok()) io = fail(io.status());
      disk = {Unwrap(std::move(io)), *directory};
    }
    return Unwrap(InitStore::Create(std::move(channel), fail, std::move(disk)));
  };
  return PyInitStore(std::make_shared<LockedInitStore>(connection, create()));
}

void Write(const PyInitStore& self, int64_t number, const std::string& name,
           const py::capsule& capsule) {
  const Buffer whole = FromDlpack(capsule, kHostDevice);
  self->Run([&](InitStore& store) { return store.Write(number, name, whole); });
}

py::capsule Read(const PyInitStore& self, int64_t number) {
  return ToDlpack(self->Run([&](InitStore& store) { return store.Read(number); }), kHostDevice);
}

void Broadcast(const PyInitStore& self, const py::capsule& capsule, int root,
               const std::string& label) {
  const Buffer buffer = FromDlpack(capsule, kHostDevice);
  self->Run([&](InitStore& store) {
    return store.channel().Run({.kind = Collective::Kind::kBroadcast,
                                .label = label,
                                .receive = buffer.data(),
                                .bytes = buffer.size(),
                                .root = root});
  });
}

// Collective. Returns every rank's `own`, which must have one length, joined in rank order.
py::bytes ExchangeBytes(const PyInitStore& self, const std::string& own, const std::string& label) {
  const std::vector<char> all =
      self->Run([&](InitStore& store) { return Exchange<char>(store.channel(), label, own); });
  return py::bytes(all.data(), all.size());
}

std::vector<std::string> TakeNotices(const PyInitStore& self) {
  return self->Run([](InitStore& store) { return store.TakeNotices(); });
}

std::pair<int64_t, int64_t> HeldBytes(const PyInitStore& self) {
  return self->Run([](const InitStore& store) {
    return std::pair(store.bytes_in_memory(), store.bytes_on_disk());
  });
}

}  // namespace

void DefineInitStore(py::module_& module) {
  py::class_<PyInitStore>(module, "InitStore")
      .def(py::init(&Create))
      .def("write", Write)
      .def("read", Read)
      .def("drop", [](const PyInitStore& self, int64_t number) { self->Drop(number); })
      .def("broadcast", Broadcast)
      .def("exchange", ExchangeBytes)
      .def("take_notices", TakeNotices)
      .def("held_bytes", HeldBytes)
      .def("call_of",
           [](const PyInitStore& self, uint64_t thread) { return self->CallOf(thread); });
}

}  // namespace shardline
