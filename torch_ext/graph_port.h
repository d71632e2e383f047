#ifndef SHARDLINE_TORCH_EXT_GRAPH_PORT_H_
#define SHARDLINE_TORCH_EXT_GRAPH_PORT_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "pybind11/pybind11.h"
#include "torch_ext/engine_handle.h"
#include "torch_ext/stable_abi.h"

namespace shardline {

// One engine as the graph ops see it. All calls need the GIL, which guards it.
class GraphPort {
 public:
  using Tensor = stable::Tensor;

  // `engine` is a Python Engine. Outside a backward pass of the engine's own, gradients go to
  // on_gradient(index, capsule). end_backward calls on_end(). keeps_graph() says whether autograd
  // retains the graph that it is running.
  GraphPort(pybind11::object engine, pybind11::object on_gradient, pybind11::object on_end,
            pybind11::object keeps_graph);
  ~GraphPort();

  // A sharded parameter is named by the value in its token, and a whole one by its address.
  static void Register(const std::shared_ptr<GraphPort>& port, int32_t index, int64_t key);
  // What offload_tensor takes.
  static int64_t RegisterPort(const std::shared_ptr<GraphPort>& port);

  // These find the port of a registered parameter, of RegisterPort's number, and of a ticket. They
  // throw if there is none.
  static std::pair<std::shared_ptr<GraphPort>, ParamId> OfParam(const Tensor& param);
  static std::shared_ptr<GraphPort> OfNumber(int64_t number);
  static std::shared_ptr<GraphPort> OfTicket(const Tensor& ticket);

  // Starts the gather and takes a hold. Returns a flat view of the engine's memory, which may be
  // read from Wait until the hold ends. Throws unless the weight has `numel` elements.
  Tensor Gather(ParamId id, int64_t numel);
  // Orders the compute stream after the gather of a held weight.
  void Wait(ParamId id);
  // Says that one of a hold's `users` is done. The last one ends the hold. Throws if `result`, that
  // user's output, lies in the gathered weight.
  void Release(ParamId id, const Tensor& result, int64_t users);
  // As WeightAccess::Expect and Planning::MoveWeight.
  void Prefetch(const std::vector<ParamId>& ids);
  void MoveWeight(ParamId id, bool to_device);
  // Hands a gradient of the parameter's dtype to the engine if OpenPass named the parameter, and
  // otherwise to on_gradient.
  void Reduce(ParamId id, const Tensor& gradient);
  // Calls on_end.
  void EndBackward() { on_end_(); }

  // Starts to offload `value`, or keeps it on the device if the engine declines. Returns a ticket:
  // a tensor on the CPU with the same shape, whose elements all are the ticket's number.
  Tensor Offload(const Tensor& value);
  // Returns the value, which may be read after Await. Throws if the ticket has been freed.
  Tensor Reload(const Tensor& ticket);
  // Orders the compute stream after the ticket's last copy, out or in.
  void Await(const Tensor& ticket);
  // Frees the activation, unless autograd retains the graph.
  void Free(const Tensor& ticket);

  // During the engine's own backward pass, the gradients of `direct` go straight to it.
  void OpenPass(const std::vector<int32_t>& direct);
  // Returns whether any did.
  bool ClosePass();
  // Ends the holds of a graph that an exception has left.
  void ReleaseAll();

  // The tickets since the last call. Their activations stay until Free or Forget.
  std::vector<int64_t> TakeTickets() { return std::exchange(new_tickets_, {}); }
  // The garbage collector may call it on any thread. So it leaves the work to the next offload.
  void Forget(const std::vector<int64_t>& tickets);

 private:
  struct Param {
    int32_t dtype = 0;
    bool direct = false;
    int holds = 0;
    // Of the holds with each count of users, how many users are done.
    absl::flat_hash_map<int64_t, int64_t> users_done;
    Buffer whole;
  };

  struct Saved {
    Tensor resident;
    std::optional<Activations::Ticket> offloaded;
    int32_t dtype = 0;
  };

  void EndHold(ParamId id);
  void Drop(int64_t ticket);
  Saved& Find(const Tensor& ticket);

  const pybind11::object engine_object_;
  EngineHandle& engine_;
  const pybind11::object on_gradient_;
  const pybind11::object on_end_;
  const pybind11::object keeps_graph_;
  int64_t number_ = 0;
  std::vector<int64_t> keys_;
  PerParam<Param> params_;
  bool took_gradient_ = false;
  int64_t tickets_ = 0;
  absl::flat_hash_map<int64_t, Saved> saved_;
  std::vector<int64_t> new_tickets_;
  std::vector<int64_t> forgotten_;
};

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_GRAPH_PORT_H_
