#include "comm/gloo/interfaces.h"

#include <ifaddrs.h>
#include <netdb.h>

#include <array>

namespace shardline {
namespace {

// IFF_LOWER_UP, of the kernel's own header. IFF_RUNNING follows it up to a second later.
constexpr unsigned kHasCarrier = 1 << 16;

}  // namespace

std::vector<std::pair<std::string, std::string>> ListInterfaces() {
  std::vector<std::pair<std::string, std::string>> found;
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return found;
  for (const ifaddrs* one = all; one != nullptr; one = one->ifa_next) {
    if (one->ifa_addr == nullptr || (one->ifa_flags & kHasCarrier) == 0) continue;
    const int family = one->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    std::array<char, NI_MAXHOST> text = {};
    const socklen_t size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    if (getnameinfo(one->ifa_addr, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0)
      found.emplace_back(one->ifa_name, text.data());
  }
  freeifaddrs(all);
  return found;
}

}  // namespace shardline
