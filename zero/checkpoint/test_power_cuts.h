#ifndef SHARDLINE_ZERO_CHECKPOINT_TEST_POWER_CUTS_H_
#define SHARDLINE_ZERO_CHECKPOINT_TEST_POWER_CUTS_H_

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "aio/directories.h"
#include "aio/faulty_system_calls.h"
#include "aio/test_files.h"
#include "core/base/file_descriptor.h"

namespace shardline {

// Records what a power cut before each system call could leave of a directory tree. A file keeps
// the bytes of its last sync. A name that its directory has not synced may be old or new.
class PowerCuts {
 public:
  // Contents by relative path. A directory's are null.
  using Image = std::map<std::string, std::shared_ptr<const std::string>>;

  // What is in `root` now counts as durable.
  PowerCuts(std::string root, FaultySystemCalls& calls) : root_(std::move(root)) {
    Synced(root_);
    for (const auto& entry : std::filesystem::recursive_directory_iterator(root_)) {
      Synced(entry.path());
    }
    calls.after_sync = [this](int fd) { Synced(absl::StrCat("/proc/self/fd/", fd)); };
    calls.before_call = [this] {
      for (const double chance : {0.0, 1.0, 0.5, 0.5, 0.5, 0.5}) Cut(chance);
    };
  }

  // Each name that is not synced is new with this chance.
  Image Cut(double chance) {
    const absl::MutexLock lock(&mutex_);
    Image image;
    Walk(Hold(root_), "", chance, image);
    images_.insert(image);
    return image;
  }

  // Once the calls have ended.
  const std::set<Image>& images() const { return images_; }

  static void Write(const Image& image, const TestDirectory& to) {
    for (const auto& [name, contents] : image) {
      if (contents == nullptr) {
        std::filesystem::create_directory(to / name);
      } else {
        std::ofstream(to / name) << *contents;
      }
    }
  }

 private:
  using Names = std::map<std::string, ino_t>;

  struct Node {
    FileDescriptor open;  // So that no other file gets its number.
    bool is_directory = false;
    Names names;
    std::shared_ptr<const std::string> contents = std::make_shared<std::string>();
  };

  // Returns 0 if it has just gone.
  ino_t Hold(const std::string& path) {
    FileDescriptor open(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    struct stat status = {};
    if (fstat(open.get(), &status) != 0) return 0;
    nodes_.try_emplace(status.st_ino, Node{std::move(open), S_ISDIR(status.st_mode)});
    return status.st_ino;
  }

  Names List(const Node& directory) {
    const std::string path = absl::StrCat("/proc/self/fd/", directory.open.get(), "/");
    Names names;
    for (const std::string& name : ListDirectory(path).value_or(std::vector<std::string>())) {
      names[name] = Hold(path + name);
    }
    return names;
  }

  void Synced(const std::string& path) {
    const absl::MutexLock lock(&mutex_);
    Node& node = nodes_.at(Hold(path));
    if (node.is_directory) {
      node.names = List(node);
    } else {
      node.contents = std::make_shared<std::string>(ContentsOf(path));
    }
  }

  void Walk(ino_t directory, const std::string& prefix, double chance, Image& image) {
    const Names old = nodes_.at(directory).names;
    const Names live = List(nodes_.at(directory));
    Names either = old;
    either.insert(live.begin(), live.end());
    for (const auto& [name, unused] : either) {
      const Names& chosen = std::bernoulli_distribution(chance)(random_) ? live : old;
      const auto found = chosen.find(name);
      if (found == chosen.end() || found->second == 0) continue;
      const Node& node = nodes_.at(found->second);
      image[prefix + name] = node.is_directory ? nullptr : node.contents;
      if (node.is_directory) Walk(found->second, prefix + name + "/", chance, image);
    }
  }

  const std::string root_;
  absl::Mutex mutex_;
  std::mt19937 random_{1};
  std::map<ino_t, Node> nodes_;
  std::set<Image> images_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_TEST_POWER_CUTS_H_
