#include "core/heap_gauge.h"

#include <dlfcn.h>
#include <malloc.h>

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

}  // namespace

int64_t HeapGauge::operator()() {
  static const WideQuery kWide = FindWideQuery();
  if (kWide != nullptr) {
    const WideInfo info = kWide();
    return static_cast<int64_t>(info.mapped + info.in_use);
  }
  const struct mallinfo info = mallinfo();
  const uint32_t low = static_cast<uint32_t>(info.hblkhd) + static_cast<uint32_t>(info.uordblks);
  return total_ += static_cast<int32_t>(low - static_cast<uint32_t>(total_));
}

}  // namespace shardline
