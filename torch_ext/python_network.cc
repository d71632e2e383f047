#include "torch_ext/python_network.h"

#include <string>
#include <thread>
#include <utility>

#include "comm/gloo/gloo_links.h"
#include "comm/gloo/interfaces.h"
#include "comm/health/failure.h"
#include "pybind11/stl.h"
#include "torch_ext/handle.h"
#include "torch_ext/python_errors.h"
#include "torch_ext/python_options.h"

namespace shardline {
namespace {

namespace py = pybind11;

class PythonNetwork final : public Network {
 public:
  PythonNetwork(std::shared_ptr<GlooLinks> links, py::object explain)
      : links_(std::move(links)), explain_(std::move(explain)) {}

  ~PythonNetwork() override {
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_XDECREF(explain_.release().ptr());
    PyGILState_Release(state);
  }

  std::optional<int> Transfer(Lane lane, std::span<const PeerPiece> sends,
                              std::span<const PeerPiece> receives,
                              KeepWaiting keep_waiting) override {
    return links_->Transfer(lane, sends, receives, keep_waiting);
  }

  absl::Status Obstacle(Lane lane, int rank) const override { return links_->Obstacle(lane, rank); }
  void Disconnect() override { links_->Disconnect(); }

  // Python runs signal handlers on its main thread, and one that ran in the middle of a failure
  // could neither use the connection nor raise. The caller must not hold the GIL.
  absl::Status Explain(const absl::Status& failure) override {
    absl::Status cause = failure;
    std::thread([&] {
      const py::gil_scoped_acquire gil;
      try {
        cause = ToStatus(Parse<Failure>(explain_(ToDict(FailureOf(failure))).cast<std::string>()));
      } catch (py::error_already_set& error) {
        error.discard_as_unraisable("explaining a failure");
      }
    }).join();
    return cause;
  }

 private:
  const std::shared_ptr<GlooLinks> links_;
  py::object explain_;
};

}  // namespace

void DefineGlooLinks(py::module_& module) {
  using Links = Handle<GlooLinks>;
  py::class_<Links>(module, "GlooLinks")
      .def(py::init(
          [](int rank, int size) { return Links(std::make_shared<GlooLinks>(rank, size)); }))
      .def("listen",
           [](const Links& links, int lane, const std::string& interface) {
             Unwrap(links->Listen(static_cast<Lane>(lane), interface));
           })
      .def("address", [](const Links& links) { return py::bytes(links->address()); })
      .def(
          "connect",
          [](const Links& links, const std::string& addresses) {
            Unwrap(links->Connect(addresses));
          },
          py::call_guard<py::gil_scoped_release>())
      .def(
          "disconnect", [](const Links& links) { links->Disconnect(); },
          py::call_guard<py::gil_scoped_release>())
      .def("watch", [](const Links& links, int rank) { links->Watch(rank); })
      .def("is_cut_off", [](const Links& links, int rank) { return links->IsCutOff(rank); });
  module.def("list_interfaces", ListInterfaces);
}

std::unique_ptr<Network> MakePythonNetwork(const py::object& links, py::object explain) {
  return std::make_unique<PythonNetwork>(links.cast<const Handle<GlooLinks>&>().get(),
                                         std::move(explain));
}

}  // namespace shardline
