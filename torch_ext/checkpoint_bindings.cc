#include <bit>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "comm/collective/exchange.h"
#include "comm/health/lockstep.h"
#include "pybind11/stl.h"
#include "torch_ext/bindings.h"
#include "torch_ext/engine_methods.h"
#include "torch_ext/handle.h"
#include "torch_ext/python_options.h"
#include "zero/checkpoint/checkpoint_format.h"
#include "zero/checkpoint/checkpoint_search.h"
#include "zero/checkpoint/checkpoint_writer.h"
#include "zero/checkpoint/coded_arrays.h"
#include "zero/checkpoint/memory_file.h"
#include "zero/restoring.h"
#include "zero/save_job.h"

namespace shardline {
namespace {

namespace py = pybind11;

using Shape = std::vector<int64_t>;
using Reader = Handle<CheckpointReader>;

using Attachment =
    std::tuple<std::string, std::string, Shape, py::capsule, ArrayRegion, int64_t, int>;

bool Save(EngineHandle& handle, const CheckpointTarget& target,
          const std::vector<std::tuple<int32_t, std::string, Shape, ArrayRegion>>& params,
          const std::vector<Attachment>& attachments, const std::string& io, bool in_background) {
  SaveRequest request = {
      .target = target, .storage = {Parse<IoOptions>(io)}, .in_background = in_background};
  for (const auto& [index, name, shape, region] : params) {
    request.params.push_back({static_cast<ParamId>(index), name, shape, region});
  }
  for (const auto& [key, dtype, shape, bytes, region, piece_elements, place] : attachments) {
    request.attachments.push_back(
        {key, dtype, shape, FromDlpack(bytes, kHostDevice), region, piece_elements, place});
  }
  return handle.Run([&](Engine& engine) { return engine.checkpoints().Save(std::move(request)); });
}

std::optional<Reader> Find(EngineHandle& handle, const CheckpointTarget& target,
                           const std::string& io) {
  const CheckpointStorage storage = {Parse<IoOptions>(io)};
  auto reader =
      handle.Run([&](Engine& engine) { return engine.checkpoints().Find(target, storage); });
  if (reader == nullptr) return std::nullopt;
  return Reader(std::move(reader));
}

void RestoreFrom(
    EngineHandle& handle, const Reader& given,
    const std::vector<std::tuple<int32_t, std::string, bool, bool, ArrayRegion>>& params,
    bool with_loss_scale) {
  RestoreRequest request = {.with_loss_scale = with_loss_scale};
  for (const auto& [index, name, with_state, with_weight, region] : params) {
    request.params.push_back({static_cast<ParamId>(index), name, with_state, with_weight, region});
  }
  CheckpointReader& reader = *given.get();
  handle.Run([&](Engine& engine) { return engine.checkpoints().Restore(reader, request); });
}

py::dict FactsOf(const Reader& reader) {
  const Manifest& manifest = reader->manifest();
  py::dict arrays;
  for (const Manifest::Array& array : manifest.arrays()) {
    arrays[py::str(array.key())] =
        py::make_tuple(std::string(ValueTypeOf(array)),
                       Shape(array.shape().begin(), array.shape().end()), array.steps());
  }
  py::list files;
  for (const Manifest::File& file : manifest.files()) files.append(file.name());
  py::dict facts;
  facts["path"] = py::bytes(reader->path());
  facts["version"] = reader->version();
  facts["arrays"] = arrays;
  facts["files"] = files;
  facts["loss_scale"] =
      manifest.has_loss_scale() ? std::optional(manifest.loss_scale().scale()) : std::nullopt;
  return facts;
}

void ReadArray(const Reader& reader, const std::string& key, const ArrayRegion& region,
               int64_t first, const py::capsule& capsule) {
  const Buffer to = FromDlpack(capsule, kHostDevice);
  const Manifest::Array* array = reader->array(key);
  if (array == nullptr) throw py::key_error(key);
  const py::gil_scoped_release no_gil;
  Unwrap(reader->Read(*array, region, first, {to.data(), static_cast<size_t>(to.size())}));
}

// One rank's save of arrays that are whole. fill(key, offset, memory) gives their bytes.
void WriteCheckpoint(const CheckpointTarget& target, const std::string& text,
                     const py::function& fill) {
  std::optional<py::error_already_set> raised;
  const auto call = [&](const Manifest::Array& array, int64_t offset, const Buffer& to) {
    try {
      fill(array.key(), offset, py::memoryview::from_memory(to.data(), to.size()));
      return absl::OkStatus();
    } catch (py::error_already_set& error) {
      raised = std::move(error);
      return absl::CancelledError();
    }
  };
  const auto manifest = Parse<Manifest>(text);
  std::vector<OwnPiece> pieces;
  for (const Manifest::Array& array : manifest.arrays()) pieces.push_back({array, {}});
  const auto scale =
      manifest.has_loss_scale() ? std::optional(manifest.loss_scale()) : std::nullopt;
  Lockstep alone;
  const auto writer = Unwrap(CheckpointWriter::Begin(target, pieces, scale, {}, nullptr, alone));
  const absl::Status status = writer->Finish(call, alone);
  if (raised.has_value()) throw py::error_already_set(*raised);
  Unwrap(status);
}

// As the engine's `agree`, `exchange` and `broadcast`, but among all parts and on host memory.
void AgreeAll(EngineHandle& handle, const std::optional<std::string>& error, bool bad_input,
              const std::string& label) {
  const auto code = bad_input ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kInternal;
  const absl::Status own = error.has_value() ? absl::Status(code, *error) : absl::OkStatus();
  handle.Run(
      [&](Engine& engine) { return Lockstep(&engine.checkpoints().ranks(), label).Agree(own); });
}

Shape ExchangeAll(EngineHandle& handle, const Shape& own, const std::string& label) {
  return handle.Run(
      [&](Engine& engine) { return Exchange<int64_t>(engine.checkpoints().ranks(), label, own); });
}

void BroadcastAll(EngineHandle& handle, const py::capsule& capsule, int root,
                  const std::string& label) {
  const Buffer buffer = FromDlpack(capsule, kHostDevice);
  handle.Run([&](Engine& engine) {
    Channel& ranks = engine.checkpoints().ranks();
    if (root < 0 || root >= ranks.size()) return absl::InvalidArgumentError("no such rank");
    return ranks.Run({.kind = Collective::Kind::kBroadcast,
                      .label = label,
                      .receive = buffer.data(),
                      .bytes = buffer.size(),
                      .root = root});
  });
}

}  // namespace

void DefineCheckpoints(py::module_& module, py::class_<EngineHandle>& engine) {
  module.def(
      "checksum",
      [](uintptr_t address, size_t bytes) {
        return ChecksumOf({std::bit_cast<const char*>(address), bytes});
      },
      py::call_guard<py::gil_scoped_release>());
  py::class_<MemoryFile, std::shared_ptr<MemoryFile>>(module, "MemoryFile")
      .def(py::init([](const std::string& path) { return Unwrap(MemoryFile::Open(path)); }))
      .def("tag",
           [](const MemoryFile& file) { return file.ReadIndex().value_or(MemoryIndex()).tag(); })
      .def("seconds",
           [](const MemoryFile& file) { return absl::ToDoubleSeconds(file.duration()); });
  py::class_<CheckpointTarget>(module, "CheckpointTarget")
      .def(py::init<std::string, std::string, bool, bool, int, std::shared_ptr<MemoryFile>,
                    int64_t>(),
           py::arg("directory") = "", py::arg("tag") = "", py::arg("latest") = true,
           py::arg("node_local") = false, py::arg("keep") = 0, py::arg("memory") = nullptr,
           py::arg("host") = 0);
  py::class_<Reader>(module, "CheckpointReader")
      .def(py::init(
          [](const std::string& path) { return Reader(Unwrap(OpenCheckpoint(path, {}))); }))
      .def("describe", FactsOf)
      .def("read", ReadArray)
      .def("close", &Reader::Release);
  module.def("write_checkpoint", WriteCheckpoint);
  engine.def("save", Save)
      .def("finish_save", Bind(&Checkpoints::FinishSave))
      .def("find_checkpoint", Find)
      .def("restore", RestoreFrom)
      .def("agree_all", AgreeAll)
      .def("exchange_all", ExchangeAll)
      .def("broadcast_all", BroadcastAll);
}

}  // namespace shardline
