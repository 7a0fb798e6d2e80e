#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <string>

#include "absl/log/check.h"

namespace quantd::testing {

// A place for a store, removed at the end, and ways to look into it and to damage it.
class ScratchStore {
 public:
  ScratchStore() { PCHECK(mkdtemp(parent_.data()) != nullptr); }
  ~ScratchStore() { std::filesystem::remove_all(parent_); }

  std::string path() const { return parent_ + "/größe store"; }
  std::string FileOf(const std::string& id) const {
    return path() + "/weights/" + id + ".safetensors";
  }

  // Files and directories, without the store itself and its four folders.
  int64_t CountEntries() const {
    return std::distance(std::filesystem::recursive_directory_iterator(parent_), {}) - 5;
  }

  void Edit(const std::string& id, const std::function<void(std::string& bytes)>& edit) const {
    std::ifstream in(FileOf(id), std::ios::binary);
    std::string bytes(std::istreambuf_iterator<char>(in), {});
    edit(bytes);
    std::ofstream(FileOf(id), std::ios::binary) << bytes;
  }

 private:
  std::string parent_ = ::testing::TempDir() + "/quantd-store-XXXXXX";
};

}  // namespace quantd::testing
