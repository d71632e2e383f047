// Binds Connection, Channel and Mailbox, and the wording of failures.

#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "comm/health/failure.h"
#include "comm/hosts/checked_channel.h"
#include "comm/hosts/mailbox.h"
#include "pybind11/stl.h"
#include "torch_ext/bindings.h"
#include "torch_ext/dlpack.h"
#include "torch_ext/handle.h"
#include "torch_ext/interruptible.h"
#include "torch_ext/python_errors.h"
#include "torch_ext/python_network.h"
#include "torch_ext/python_options.h"

namespace shardline {
namespace {

namespace py = pybind11;

using NoGil = py::call_guard<py::gil_scoped_release>;
using PyConnection = Handle<Connection>;
using Pieces = std::vector<std::pair<uintptr_t, size_t>>;

// Something that was opened on a connection.
template <typename T>
struct Opened {
  std::shared_ptr<Connection> connection;
  std::unique_ptr<T> object;
};
using PyChannel = Handle<Opened<Channel>>;
using PyMailbox = Handle<Opened<Mailbox>>;

template <typename T>
Handle<Opened<T>> Keep(const PyConnection& connection, absl::StatusOr<std::unique_ptr<T>> object) {
  return Handle(std::make_shared<Opened<T>>(connection.get(), Unwrap(std::move(object))));
}

// A tensor's data_ptr(). DLPack would cost as much as a small collective does.
char* At(uintptr_t address) {
  return reinterpret_cast<char*>(address);  // NOLINT(performance-no-int-to-ptr)
}

PyConnection Connect(const std::string& options, const py::object& links, py::object explain) {
  std::unique_ptr<Network> adapted =
      links.is_none() ? nullptr : MakePythonNetwork(links, std::move(explain));
  const auto create = [&] {
    const py::gil_scoped_release no_gil;
    return Connection::Create(Parse<ConnectionOptions>(options), std::move(adapted));
  };
  return PyConnection(Unwrap(create()));
}

auto RowOf(int job_rank, const Journal::Entry& entry) {
  return std::tuple(job_rank, static_cast<int>(entry.lane), entry.number, entry.description,
                    entry.begin_ns, entry.end_ns, entry.failed);
}

py::list Entries(const PyConnection& connection) {
  const Topology& topology = connection->topology();
  py::list rows;
  for (const int rank : topology.members()) {
    for (const Journal::Entry& entry : connection->journal().Entries(topology.member_of(rank))) {
      rows.append(RowOf(topology.job_rank(rank), entry));
    }
  }
  return rows;
}

py::list Latest(const PyConnection& connection) {
  const Topology& topology = connection->topology();
  py::list rows;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (const auto entry =
            connection->journal().Latest(topology.member(), static_cast<Lane>(lane))) {
      rows.append(RowOf(topology.job_rank(topology.rank()), *entry));
    }
  }
  return rows;
}

// For each channel: its team's tag, its lane, how many calls have begun and whether one goes on.
py::list Progress(const PyConnection& connection) {
  py::list rows;
  for (Team* team : connection->teams()) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const Team::Progress& progress = team->progress(static_cast<Lane>(lane));
      const int64_t begun = progress.begun;
      if (progress.is_open)
        rows.append(std::tuple(team->tag(), lane, begun, progress.ended < begun));
    }
  }
  return rows;
}

// The first failure, once the hosts have agreed on its cause.
py::object FirstFailure(const PyConnection& connection) {
  absl::Status status = connection->status();
  if (status.ok()) return py::none();
  {
    const py::gil_scoped_release no_gil;
    status = connection->Fail(status);
  }
  return ToDict(FailureOf(status));
}

template <auto kTest>
std::vector<int> RanksThat(const PyConnection& connection) {
  const Topology& topology = connection->topology();
  std::vector<int> ranks;
  for (const int rank : topology.members()) {
    if ((connection->control_block().*kTest)(topology.member_of(rank)))
      ranks.push_back(topology.job_rank(rank));
  }
  return ranks;
}

void DefineConnection(py::module_& module) {
  py::class_<PyConnection>(module, "Connection")
      .def(py::init(&Connect))
      .def(
          "fail",
          [](const PyConnection& self, const std::string& failure) {
            return std::string(self->Fail(ToStatus(Parse<Failure>(failure))).message());
          },
          NoGil())
      .def("failed", [](const PyConnection& self) { return !self->status().ok(); })
      .def(
          "close", [](const PyConnection& self) { self->Close(); }, NoGil())
      .def("release", &PyConnection::Release)
      .def("set_timeout", [](const PyConnection& self, double s) { self->set_timeout_s(s); })
      .def("timeout", [](const PyConnection& self) { return self->timeout_s(); })
      .def("set_location",
           [](const PyConnection& self, const std::string& location) {
             self->journal().SetLocation(location);
           })
      .def("failure", FirstFailure)
      .def("note_subgroups",
           [](const PyConnection& self) { self->control_block().NoteSubgroups(); })
      .def("note_waiting", [](const PyConnection& self) { self->journal().NoteWaitingElsewhere(); })
      .def("is_waiting",
           [](const PyConnection& self) {
             return self->journal().IsWaiting(self->topology().member());
           })
      .def("progress", Progress)
      .def("entries", Entries)
      .def("latest", Latest)
      .def("departed", RanksThat<&ControlBlock::IsGone>)
      .def("dead", RanksThat<&ControlBlock::HasDied>);
}

Collective CallOf(int kind, uintptr_t send, uintptr_t receive, int64_t bytes, int scalar, int op,
                  int root, double timeout_s) {
  return {.kind = static_cast<Collective::Kind>(kind),
          .send = At(send),
          .receive = At(receive),
          .bytes = bytes,
          .root = root,
          .op = static_cast<ReduceOp>(op),
          .scalar = static_cast<Scalar>(scalar),
          .timeout_s = timeout_s};
}

void Run(const PyChannel& channel, const Collective& call) {
  const Opened<Channel>& opened = *channel.get();
  const py::gil_scoped_release no_gil;
  const auto run = [&] {
    const absl::Status status = opened.object->Run(call);
    // A mismatch ends only its channel, and here it must end the mailbox too.
    return absl::IsAborted(status) ? opened.connection->Fail(status) : status;
  };
  Unwrap(Interruptible(*opened.connection).Run(run));
}

void DefineChannel(py::module_& module) {
  py::class_<PyChannel>(module, "Channel")
      .def(py::init([](const PyConnection& connection) {
        return Keep(connection, OpenChannel(connection.get(), kControlLane));
      }))
      .def("run",
           [](const PyChannel& self, int kind, uintptr_t send, uintptr_t receive, int64_t bytes,
              int scalar, int op, int root, double timeout_s) {
             Run(self, CallOf(kind, send, receive, bytes, scalar, op, root, timeout_s));
           })
      .def("run_any",
           [](const PyChannel& self, int kind, uintptr_t send, uintptr_t receive, int64_t bytes,
              int scalar, int op, int root, double timeout_s, const Pieces& sends,
              const Pieces& receives, std::string label, bool on_gpu, bool wait_for_all) {
             Collective call = CallOf(kind, send, receive, bytes, scalar, op, root, timeout_s);
             for (const auto& [address, size] : sends) call.sends.emplace_back(At(address), size);
             for (const auto& [address, size] : receives)
               call.receives.emplace_back(At(address), size);
             call.label = std::move(label);
             call.on_gpu = on_gpu;
             call.wait_for_all = wait_for_all;
             Run(self, call);
           });
}

template <auto kMethod>
Mailbox::MessagePtr Post(const PyMailbox& mailbox, int rank, int64_t tag, int scalar,
                         const py::capsule& tensor) {
  Buffer buffer = FromDlpack(tensor, kHostDevice);
  const py::gil_scoped_release no_gil;
  return Unwrap(
      (*mailbox->object.*kMethod)(rank, tag, static_cast<Scalar>(scalar), std::move(buffer)));
}

void DefineMailbox(py::module_& module) {
  py::class_<Mailbox::Message, Mailbox::MessagePtr>(module, "Message")
      .def("done", &Mailbox::Message::done)
      .def("rank", &Mailbox::Message::rank);
  py::class_<PyMailbox>(module, "Mailbox")
      .def(py::init([](const PyConnection& connection) {
        return Keep(connection, Mailbox::Open(connection.get()));
      }))
      .def("send", Post<&Mailbox::Send>)
      .def("receive", Post<&Mailbox::Receive>)
      .def(
          "wait",
          [](const PyMailbox& self, const Mailbox::Message& message, double limit_s) {
            const auto wait = [&] { return self->object->Await(message, limit_s); };
            return Unwrap(Interruptible(*self->connection).Run(wait));
          },
          NoGil())
      .def("close", [](const PyMailbox& self) { self->object->Close(); }, NoGil());
}

}  // namespace

void DefineComm(py::module_& module) {
  std::vector<std::string_view> scalars;
  scalars.reserve(kScalars.size());
  for (const ScalarInfo& scalar : kScalars) scalars.push_back(scalar.name);
  module.attr("SCALARS") = scalars;
  module.attr("REDUCE_OPS") = kReduceOpNames;
  module.def("name_ranks", [](const std::vector<int>& ranks) { return NameRanks(ranks); });
  module.def("describe_failure",
             [](const std::string& text) { return Describe(Parse<Failure>(text)); });
  DefineGlooLinks(module);
  DefineConnection(module);
  DefineChannel(module);
  DefineMailbox(module);
}

}  // namespace shardline
