#include "core/base/heap_gauge.h"

#include <dlfcn.h>
#include <malloc.h>

#include <algorithm>
#include <array>
#include <cstddef>

namespace shardline {
namespace {

// struct mallinfo2, which the oldest glibc that we support does not declare.
struct WideInfo {
  std::array<size_t, 4> before;
  size_t mapped;
  std::array<size_t, 2> between;
  size_t in_use;
  std::array<size_t, 2> after;
};
using WideQuery = WideInfo (*)();

// Null unless it is of the library that malloc is from.
WideQuery FindWideQuery() {
  void* query = dlsym(RTLD_DEFAULT, "mallinfo2");
  Dl_info own = {};
  Dl_info allocator = {};
  if (query == nullptr || dladdr(query, &own) == 0) return nullptr;
  dladdr(dlsym(RTLD_DEFAULT, "malloc"), &allocator);
  return own.dli_fbase == allocator.dli_fbase ? reinterpret_cast<WideQuery>(query) : nullptr;
}

// For a counter of which only the low 32 bits are known.
void Follow(int64_t& total, int low) {
  total += static_cast<int32_t>(static_cast<uint32_t>(low) - static_cast<uint32_t>(total));
}

}  // namespace

int64_t HeapGauge::operator()(bool restart) {
  static const WideQuery kWide = FindWideQuery();
  if (kWide != nullptr) {
    const WideInfo info = kWide();
    mapped_ = static_cast<int64_t>(info.mapped);
    heap_ = static_cast<int64_t>(info.in_use);
  } else {
    const struct mallinfo info = mallinfo();  // NOLINT(concurrency-mt-unsafe): it locks each arena.
    Follow(mapped_, info.hblkhd);
    Follow(heap_, info.uordblks);
  }
  heap_peak_ = restart ? heap_ : std::max(heap_peak_, heap_);
  return mapped_ + heap_peak_;
}

}  // namespace shardline
