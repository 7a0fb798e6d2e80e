// What a process spends, as the kernel counts it.

#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>

namespace quantd::bench {

struct Usage {
  // So far. For another process than this one, the switches of threads that have ended are missing.
  static Usage Of(pid_t pid);

  void AddDifference(const Usage& before, const Usage& after);
  // The means for one of so many calls.
  std::string Text(int64_t calls) const;

  double user_seconds = 0;
  double system_seconds = 0;
  double page_faults = 0;
  double context_switches = 0;
};

}  // namespace quantd::bench
