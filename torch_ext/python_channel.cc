#include "torch_ext/python_channel.h"

#include <string>
#include <utility>

namespace shardline {
namespace {

namespace py = pybind11;

py::object View(const void* data, int64_t bytes) {
  if (data == nullptr) return py::none();
  // torch warns about read-only buffers, even those that it only sends.
  return py::memoryview::from_memory(const_cast<void*>(data), bytes, /*readonly=*/false);
}

class PythonChannel final : public Channel {
 public:
  explicit PythonChannel(py::object channel)
      : rank_(channel.attr("rank").cast<int>()),
        size_(channel.attr("size").cast<int>()),
        channel_(std::move(channel)) {}

  ~PythonChannel() override {
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_XDECREF(channel_.release().ptr());
    PyGILState_Release(state);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  absl::Status Run(const Collective& call) override {
    const py::gil_scoped_acquire gil;
    try {
      channel_.attr("run")(call.kind, call.label, View(call.send, call.send_bytes(size_)),
                           View(call.receive, call.receive_bytes(size_)), call.root, call.average);
    } catch (const py::error_already_set& error) {
      if (error.matches(PyExc_KeyboardInterrupt)) return absl::CancelledError("interrupted");
      return absl::UnavailableError(std::string(py::str(error.value())));
    }
    return absl::OkStatus();
  }

  void Abort() override {
    const py::gil_scoped_acquire gil;
    try {
      channel_.attr("abort")();
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("aborting a channel");
    }
  }

 private:
  const int rank_;
  const int size_;
  py::object channel_;
};

}  // namespace

std::unique_ptr<Channel> MakePythonChannel(py::object channel) {
  return std::make_unique<PythonChannel>(std::move(channel));
}

}  // namespace shardline
