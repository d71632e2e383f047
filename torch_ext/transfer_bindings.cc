// What Python needs in order to bring all shards of a tensor to one rank, and back.

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "pybind11/stl.h"
#include "torch_ext/bindings.h"
#include "torch_ext/dlpack.h"
#include "torch_ext/engine_handle.h"

namespace shardline {
namespace {

namespace py = pybind11;

// For each rank, the offset and the size of its piece, in bytes.
using Places = std::vector<std::pair<int64_t, int64_t>>;

std::vector<Piece> PiecesOf(const Buffer& buffer, const Places& places) {
  std::vector<Piece> pieces;
  pieces.reserve(places.size());
  for (const auto& [offset, bytes] : places) {
    if (offset < 0 || bytes < 0 || offset > buffer.size() - bytes) {
      throw std::invalid_argument("a piece of an all-to-all lies outside its buffer");
    }
    pieces.emplace_back(buffer.data() + offset, static_cast<size_t>(bytes));
  }
  return pieces;
}

void AllToAll(EngineHandle& handle, const py::capsule& send, const Places& sends,
              const py::capsule& receive, const Places& receives, int64_t bytes,
              const std::string& label) {
  const Buffer from = FromDlpack(send, handle.device());
  const Buffer to = FromDlpack(receive, handle.device());
  const std::vector<Piece> outgoing = PiecesOf(from, sends);
  const std::vector<Piece> incoming = PiecesOf(to, receives);
  handle.Run(
      [&](Engine& engine) { return engine.group().AllToAll(outgoing, incoming, bytes, label); });
}

// For each parameter, the elements of a shard with its padding.
std::vector<int64_t> ShardLengths(EngineHandle& handle) {
  return handle.Run([](const Engine& engine) {
    std::vector<int64_t> lengths;
    lengths.reserve(engine.layout().size());
    for (const ParamId id : engine.layout().ids()) {
      lengths.push_back(engine.layout()[id].shard_numel);
    }
    return lengths;
  });
}

}  // namespace

void DefineTransfers(py::class_<EngineHandle>& engine) {
  engine.def("all_to_all", AllToAll).def("shard_lengths", ShardLengths);
}

}  // namespace shardline
