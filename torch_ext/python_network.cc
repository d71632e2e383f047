#include "torch_ext/python_network.h"

#include <functional>
#include <string>
#include <thread>
#include <utility>

#include "comm/health/failure.h"
#include "pybind11/stl.h"
#include "torch_ext/python_options.h"

namespace shardline {
namespace {

namespace py = pybind11;

py::list ListOf(std::span<const Network::PeerPiece> pieces) {
  py::list list;
  for (const auto& [rank, piece] : pieces) {
    list.append(py::make_tuple(rank, py::memoryview::from_memory(piece.data(), std::ssize(piece))));
  }
  return list;
}

// Python runs signal handlers on its main thread, and one that ran in the middle of a failure
// could neither use the connection nor raise. The caller must not hold the GIL.
void OnAnotherThread(const std::function<void()>& body) { std::thread(body).join(); }

class PythonNetwork final : public Network {
 public:
  explicit PythonNetwork(py::object network) : network_(std::move(network)) {}

  ~PythonNetwork() override {
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_XDECREF(network_.release().ptr());
    PyGILState_Release(state);
  }

  std::optional<int> Transfer(Lane lane, std::span<const PeerPiece> sends,
                              std::span<const PeerPiece> receives, double timeout_s) override {
    const py::gil_scoped_acquire gil;
    try {
      return network_
          .attr("transfer")(static_cast<int>(lane), ListOf(sends), ListOf(receives), timeout_s)
          .cast<std::optional<int>>();
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("a transfer over Gloo");
      DisconnectHere();  // The network may still hold the pieces.
      return (receives.empty() ? sends : receives).front().rank;
    }
  }

  void Disconnect() override {
    OnAnotherThread([this] { DisconnectHere(); });
  }

  absl::Status Explain(const absl::Status& failure) override {
    absl::Status cause = failure;
    OnAnotherThread([&] {
      const py::gil_scoped_acquire gil;
      try {
        const py::object text = network_.attr("explain")(ToDict(FailureOf(failure)));
        cause = ToStatus(Parse<Failure>(text.cast<std::string>()));
      } catch (py::error_already_set& error) {
        error.discard_as_unraisable("explaining a failure");
      }
    });
    return cause;
  }

 private:
  void DisconnectHere() {
    const py::gil_scoped_acquire gil;
    try {
      network_.attr("disconnect")();
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("disconnecting Gloo");
    }
  }

  py::object network_;
};

}  // namespace

std::unique_ptr<Network> MakePythonNetwork(py::object network) {
  return std::make_unique<PythonNetwork>(std::move(network));
}

}  // namespace shardline
