#include "comm/health/journal.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "comm/health/fixed_text.h"

namespace shardline {
namespace {

constexpr auto kRelease = std::memory_order_release;
constexpr int64_t kWaitingNs = 400'000'000;  // Several naps.
constexpr int64_t kElsewhereNs = 1'000'000'000;

int64_t Now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

struct Journal::Page {
  struct Slot {
    std::atomic<int64_t> number;  // 0 while the slot is rewritten.
    std::atomic<int64_t> begin_ns;
    std::atomic<int64_t> end_ns;
    std::atomic<bool> failed;
    ShmText<231> description;
  };
  struct alignas(64) Ring {
    std::atomic<int64_t> count;
    std::array<Slot, kEntries> slots;
  };

  std::array<Ring, kLanes> lanes;
  std::atomic<int64_t> waited_ns;
  ShmText<256> location;
};

int64_t Journal::Bytes(int members) { return static_cast<int64_t>(members * sizeof(Page)); }

Journal::Journal(int member, Buffer memory) : member_(member), memory_(std::move(memory)) {}

Journal::Page& Journal::page(int member) const { return memory_.as<Page>()[member]; }

int64_t Journal::Begin(Lane lane, std::string_view description) {
  Page::Ring& ring = page(member_).lanes[lane];
  const int64_t number = ring.count + 1;
  Page::Slot& slot = ring.slots[number % kEntries];
  slot.number = 0;
  slot.begin_ns.store(Now(), kRelease);
  slot.end_ns.store(0, kRelease);
  slot.failed.store(false, kRelease);
  slot.description.Set(description);
  slot.number.store(number, kRelease);
  ring.count.store(number, kRelease);
  SetLocation("");
  return number;
}

void Journal::End(Lane lane, int64_t number, bool failed) {
  Page::Slot& slot = page(member_).lanes[lane].slots[number % kEntries];
  if (slot.number != number) return;
  slot.failed.store(failed, kRelease);
  slot.end_ns.store(Now(), kRelease);
}

void Journal::SetLocation(std::string_view location) { page(member_).location.Set(location); }

void Journal::NoteWaiting() { page(member_).waited_ns = Now(); }

void Journal::NoteWaitingElsewhere() { page(member_).waited_ns = Now() + kElsewhereNs; }

bool Journal::IsWaiting(int member) const { return Now() - page(member).waited_ns < kWaitingNs; }

std::optional<Journal::Entry> Journal::Read(int member, Lane lane, int64_t number) const {
  const Page::Slot& slot = page(member).lanes[lane].slots[number % kEntries];
  if (number == 0 || slot.number != number) return std::nullopt;
  Entry entry = {lane, number, slot.description.Get(), slot.begin_ns, slot.end_ns, slot.failed};
  return slot.number == number ? std::optional(std::move(entry)) : std::nullopt;
}

std::optional<Journal::Entry> Journal::Latest(int member, Lane lane) const {
  const Page::Ring& ring = page(member).lanes[lane];
  const int64_t count = ring.count;
  for (int64_t number = count; number > std::max<int64_t>(count - kEntries, 0); --number) {
    if (ring.slots[number % kEntries].end_ns == 0) return Read(member, lane, number);
  }
  return Read(member, lane, count);
}

std::vector<Journal::Entry> Journal::Entries(int member) const {
  std::vector<Entry> entries;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int64_t count = page(member).lanes[lane].count;
    for (int64_t number = std::max<int64_t>(count - kEntries, 0) + 1; number <= count; ++number) {
      if (auto entry = Read(member, static_cast<Lane>(lane), number)) entries.push_back(*entry);
    }
  }
  return entries;
}

RankState Journal::Activity(int member) const {
  RankState state;
  state.set_location(page(member).location.Get());
  for (int lane = 0; lane < kLanes; ++lane) {
    const std::optional<Entry> entry = Latest(member, static_cast<Lane>(lane));
    if (!entry.has_value() || entry->end_ns != 0) continue;
    absl::StrAppend(state.mutable_operation(), state.operation().empty() ? "" : " and ",
                    entry->description);
  }
  return state;
}

}  // namespace shardline
