#pragma once

#include <array>
#include <cstddef>

#include "google/protobuf/arena.h"

namespace quantd::wire {

// Room for the parts of one small message, which would otherwise take a dozen allocations.
class StackArena {
 public:
  template <typename Message>
  Message& Make() {
    return *google::protobuf::Arena::Create<Message>(&arena_);
  }

 private:
  alignas(std::max_align_t) std::array<char, 4096> block_;
  google::protobuf::Arena arena_{block_.data(), block_.size()};
};

}  // namespace quantd::wire
