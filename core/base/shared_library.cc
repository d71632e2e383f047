#include "core/base/shared_library.h"

#include <dlfcn.h>

#include <utility>

#include "absl/strings/str_cat.h"

namespace shardline {

SharedLibrary::SharedLibrary(std::string name, void* handle)
    : name_(std::move(name)), handle_(handle) {}

absl::StatusOr<SharedLibrary> SharedLibrary::Open(const std::string& name) {
  void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread.
  if (handle == nullptr) return absl::NotFoundError(dlerror());
  return SharedLibrary(name, handle);
}

absl::StatusOr<SharedLibrary> SharedLibrary::Find(const std::string& name) {
  void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
  if (handle == nullptr) return absl::NotFoundError(absl::StrCat(name, " is not loaded"));
  return SharedLibrary(name, handle);
}

absl::StatusOr<void*> SharedLibrary::Address(const char* symbol) const {
  if (void* address = dlsym(handle_, symbol)) return address;
  return absl::NotFoundError(absl::StrCat(name_, " is too old: it has no ", symbol));
}

}  // namespace shardline
