#include "torch_ext/python_network.h"

#include <string>
#include <thread>
#include <utility>

#include "comm/gloo/gloo_links.h"
#include "comm/health/failure.h"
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

// Returns call(), which needs the GIL, or the text of the exception that it raises.
template <typename Call>
absl::StatusOr<std::string> InPython(const Call& call) {
  const py::gil_scoped_acquire gil;
  try {
    return call();
  } catch (const py::error_already_set& error) {
    return absl::UnavailableError(std::string(py::str(error.value())));
  }
}

void ConnectLane(const Handle<GlooLinks>& links, int lane, const py::object& store,
                 const std::string& interface, double timeout_s) {
  const GlooLinks::Store adapted = {
      .set =
          [&](const std::string& key, const std::string& value) {
            return InPython([&] {
                     store.attr("set")(key, py::bytes(value));
                     return std::string();
                   })
                .status();
          },
      .get =
          [&](const std::string& key) {
            return InPython([&] { return store.attr("get")(key).cast<std::string>(); });
          }};
  const py::gil_scoped_release no_gil;
  Unwrap(links->Connect(static_cast<Lane>(lane), adapted, interface, timeout_s));
}

}  // namespace

void DefineGlooLinks(py::module_& module) {
  using Links = Handle<GlooLinks>;
  py::class_<Links>(module, "GlooLinks")
      .def(py::init(
          [](int rank, int size) { return Links(std::make_shared<GlooLinks>(rank, size)); }))
      .def("connect", ConnectLane)
      .def("is_cut_off", [](const Links& links, int rank) { return links->IsCutOff(rank); });
}

std::unique_ptr<Network> MakePythonNetwork(const py::object& links, py::object explain) {
  return std::make_unique<PythonNetwork>(links.cast<const Handle<GlooLinks>&>().get(),
                                         std::move(explain));
}

}  // namespace shardline
