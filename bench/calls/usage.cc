#include "bench/calls/usage.h"

#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace quantd::bench {
namespace {

double ContextSwitches(pid_t pid) {
  if (rusage own{}; pid == getpid() && getrusage(RUSAGE_SELF, &own) == 0) {
    return static_cast<double>(own.ru_nvcsw + own.ru_nivcsw);
  }
  double sum = 0;
  std::error_code error;
  for (const auto& thread :
       std::filesystem::directory_iterator(absl::StrCat("/proc/", pid, "/task"), error)) {
    std::ifstream status(thread.path() / "status");
    for (std::string word; status >> word;) {
      if (double count = 0; word.ends_with("ctxt_switches:") && status >> count) sum += count;
    }
  }
  return sum;
}

}  // namespace

Usage Usage::Of(pid_t pid) {
  Usage usage{.context_switches = ContextSwitches(pid)};
  std::ifstream stat(absl::StrCat("/proc/", pid, "/stat"));
  std::string skipped;
  std::getline(stat, skipped, ')');
  for (int field = 3; field < 10; ++field) stat >> skipped;
  stat >> usage.page_faults >> skipped >> skipped >> skipped >> usage.user_seconds >>
      usage.system_seconds;
  const auto ticks = static_cast<double>(sysconf(_SC_CLK_TCK));
  usage.user_seconds /= ticks;
  usage.system_seconds /= ticks;
  return usage;
}

void Usage::AddDifference(const Usage& before, const Usage& after) {
  for (const auto member : {&Usage::user_seconds, &Usage::system_seconds, &Usage::page_faults,
                            &Usage::context_switches}) {
    this->*member += after.*member - before.*member;
  }
}

std::string Usage::Text(int64_t calls) const {
  const double share = 1 / static_cast<double>(calls);
  return absl::StrFormat("%.0f + %.0f µs of user and system time, %.1f switches, %.1f page faults",
                         user_seconds * share * 1e6, system_seconds * share * 1e6,
                         context_switches * share, page_faults * share);
}

}  // namespace quantd::bench
