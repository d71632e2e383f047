#ifndef SHARDLINE_CORE_BASE_SHARED_LIBRARY_H_
#define SHARDLINE_CORE_BASE_SHARED_LIBRARY_H_

#include <string>

#include "absl/status/statusor.h"

namespace shardline {

// A vendor's library, opened at run time. It stays loaded for the life of the process.
class SharedLibrary {
 public:
  // Loads `name`, a path or a file name that the dynamic loader searches for.
  static absl::StatusOr<SharedLibrary> Open(const std::string& name);
  // Fails unless the process has loaded it already.
  static absl::StatusOr<SharedLibrary> Find(const std::string& name);

  // Sets `function` to `symbol`, or to null and returns an error.
  template <typename Function>
  absl::Status Bind(const char* symbol, Function*& function) const {
    const absl::StatusOr<void*> address = Address(symbol);
    function = reinterpret_cast<Function*>(address.value_or(nullptr));
    return address.status();
  }

 private:
  SharedLibrary(std::string name, void* handle);

  absl::StatusOr<void*> Address(const char* symbol) const;

  std::string name_;
  void* handle_;
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_BASE_SHARED_LIBRARY_H_
