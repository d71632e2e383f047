#ifndef SHARDLINE_ZERO_WEIGHTS_GATHER_SCHEDULER_H_
#define SHARDLINE_ZERO_WEIGHTS_GATHER_SCHEDULER_H_

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "zero/planner/prefetch_window.h"
#include "zero/state/context.h"
#include "zero/state/round_pace.h"
#include "zero/weights/gathered_units.h"

namespace shardline {

// What a rank is doing. Of ranks that wait for each other, those in an earlier phase go first.
enum class Phase : uint8_t {
  kOutside,        // No pass is under way, and weights are gathered one by one.
  kCall,           // A forward pass that does not train, or of a part of the model.
  kBackwardCall,   // A backward pass that reduces nothing.
  kBeforeForward,  // Waiting until the others have ended such passes.
  kForward,
  kBackward,
  kJoin,  // Waiting until the others have ended all that they do.
};

// Turns uses of weights that differ from rank to rank into gathers that all launch in one order.
//
// Ranks can always *ask*. Before each use, a rank tells the others over the control channel what it
// wants, or that it has ended its pass. All gather the earliest unit that any wants, and the one
// that is expected after it. The ranks that wanted it go on, and the others ask again. That serves
// any uses, at the price of a host exchange for each, and merges the ranks' orders into one.
//
// Once two steps' passes have had the same merged order, with each unit in it once, later ones
// *follow* that with no exchange. A rank launches the gathers of the units that it skips, and may
// use a unit again until it turns to the next. For any other use it goes back to asking, which
// works if all ranks do so at the same point, and is a mismatch if not. Ranks that have ever needed
// a unit twice, or been in different phases, keep asking.
//
// Where weights travel as codes, a rank may need an exact gather of a weight that all of them hold,
// and so cannot count on the others to be asking. They therefore ask before and after each training
// pass, unless they have just joined. A rank that is following first runs to the end of the order,
// where it will find them.
//
// All that decides between the two comes from the exchanges, and so is the same on all ranks.
class GatherScheduler {
 public:
  GatherScheduler(const Context& context, GatheredUnits& gathered);

  // Collective. Ends any pass, and begins one. A kBackward pass needs `rounds`, until its end.
  absl::Status Begin(Phase phase, RoundPace* rounds = nullptr);
  // Collective. Takes part in the gathers that other ranks still need for this pass.
  absl::Status End();
  // Collective. Ends any pass, and takes part in the others' gathers until all have come here.
  absl::Status Join();
  // Leaves the pass with no word to the others, which must all be at the same point.
  void Abandon();

  // Collective, unless this rank is using the item already. Afterwards its gather has begun.
  // `by_all` says that every rank is going to use this exact item, so that they can wait for each
  // other. If they did not, a late one would gather shards that the others have already written.
  absl::Status Use(Item item, bool by_all = false);
  // Says in which order these units are likely to be used, where no pass has shown that.
  void Expect(std::span<const int> units);

  Phase phase() const { return phase_; }
  // The merged orders of the last forward and backward pass in which the ranks asked.
  std::vector<int> order() const;

 private:
  static constexpr Item kNone = -1;
  static constexpr Item kUnknown = -2;

  struct Request;

  struct Order {
    std::vector<int> units;
    bool known = false;
    bool repeated = false;
    // A rank may need a unit that it lacks. So the ranks ask once they have followed it to its end.
    bool open = false;
    bool irregular = false;
  };

  bool trains() const { return phase_ == Phase::kForward || phase_ == Phase::kBackward; }
  bool reversed() const { return phase_ == Phase::kBackward || phase_ == Phase::kBackwardCall; }
  Order& current() { return phase_ == Phase::kForward ? forward_ : backward_; }
  bool IsRoot(Item item) const;
  bool IsNewUse(Item item) const;
  Item& SuccessorOf(Item item) { return successors_[reversed() ? 1 : 0][item + 1]; }
  Item Guess();

  absl::Status UseExact(Item item, bool by_all);
  absl::Status BeginForward();
  absl::Status BeginBackward();
  absl::Status Follow();
  absl::Status FillWindow();
  absl::Status Advance(size_t steps);
  absl::Status Ask(Phase phase, int64_t turn, Item item, const std::string& what);
  absl::Status Serve(const Request& first, std::span<const Request> all);
  void Learn();

  const Context& context_;
  GatheredUnits& gathered_;
  const bool has_codes_;
  Order forward_;
  Order backward_;
  // For each schedule of rounds, how many go after each unit of the backward order.
  std::map<int64_t, std::vector<int64_t>> paces_;
  bool trusts_forward_ = false;
  // Since the last backward pass: the training passes, and whether the last followed to its end.
  int forwards_ = 0;
  bool followed_ = false;
  // Whether the ranks have asked outside training passes since the last one began.
  bool asked_outside_ = false;
  // This rank's own experience of which unit comes after which, in each direction.
  std::array<std::vector<Item>, 2> successors_;

  // The rest is about the present pass.
  Phase phase_ = Phase::kOutside;
  RoundPace* rounds_ = nullptr;
  std::unique_ptr<PrefetchWindow> window_;  // While it follows.
  bool learns_ = false;
  bool served_exact_ = false;
  bool had_all_ = false;  // Every unit was gathered when it began, so no rank can need another.
  std::vector<int> served_;
  std::vector<int64_t> pace_;
  std::vector<bool> used_;
  Item last_ = kNone;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_WEIGHTS_GATHER_SCHEDULER_H_
