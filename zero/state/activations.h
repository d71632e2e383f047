#ifndef SHARDLINE_ZERO_STATE_ACTIVATIONS_H_
#define SHARDLINE_ZERO_STATE_ACTIVATIONS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "core/device/buffer.h"
#include "zero/state/context.h"
#include "zero/tiers/location.h"

namespace shardline {

// Keeps what a forward pass saves outside the device until its backward pass. No other rank takes
// part. It has its own stream, so that it never waits behind one.
class Activations {
 public:
  enum class Ticket : int64_t {};

  // Takes no memory until the first Offload. `context` must outlive the result.
  static absl::StatusOr<std::unique_ptr<Activations>> Create(const Context& context);
  // Waits for the copies that are under way.
  ~Activations();

  // How much of each forward pass's is to go.
  void SetQuota(int64_t bytes) { quota_ = bytes; }
  // Starts the count of the next pass, and returns all that was offered in the last. Forward passes
  // that share a backward pass count together.
  int64_t TakeOfferedBytes();

  // Starts to copy `value` out, and holds it until Wait. Returns nothing if it is to stay.
  absl::StatusOr<std::optional<Ticket>> Offload(const Buffer& value);
  // Starts to copy it into `to`, and holds that until Wait. It can be reloaded again.
  absl::Status Reload(Ticket ticket, const Buffer& to);
  // Orders the compute stream after the last copy.
  absl::Status Wait(Ticket ticket);
  // Ends the ticket, and keeps its storage for later activations. Reload and Wait then fail for it.
  // An unknown ticket is ignored.
  void Free(Ticket ticket);

 private:
  struct Storage {
    int64_t bytes = 0;
    Buffer memory;
    std::unique_ptr<SwapFile::Region> region;
  };

  struct Entry {
    Storage storage;
    Location stored;
    Buffer held;
    EventPtr copied;
  };

  explicit Activations(const Context& context) : context_(context) {}

  Tier tier() const { return context_.options.planner().offload_activations().tier(); }
  absl::StatusOr<Storage> TakeStorage(int64_t bytes);
  absl::StatusOr<Entry*> Find(Ticket ticket);
  void FinishCopy(Entry& entry) const;

  const Context& context_;
  int64_t quota_ = INT64_MAX;
  int64_t offered_ = 0;
  int64_t tickets_ = 0;
  absl::flat_hash_map<Ticket, Entry> entries_;
  std::multimap<int64_t, Storage> free_;
  std::unique_ptr<Stream> stream_;  // Null if nothing may be offloaded.
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_STATE_ACTIVATIONS_H_
