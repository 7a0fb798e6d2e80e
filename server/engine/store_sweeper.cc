#include "server/engine/store_sweeper.h"

#include <chrono>
#include <ctime>
#include <ranges>

#include "absl/log/log.h"
#include "formats/status.h"
#include "server/engine/periodic.h"

namespace quantd::engine {
namespace {

// Far more than a writer pauses between two steps, or the clocks of two machines differ.
constexpr std::chrono::minutes kSweepGrace(15);
constexpr std::chrono::seconds kFirstSweep(1);
// The sweep rests after this much CPU time, for so many times as long.
constexpr std::chrono::milliseconds kSweepSlice(2);
constexpr int kRestFactor = 50;
// So many files are examined before the daemon serves. A bad copy shows in any of them.
constexpr int kFilesAtStart = 100;
constexpr int kFilesInReport = 20;

std::chrono::nanoseconds ThreadCpuTime() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

StoreSweeper::StoreSweeper(const store::Store& store, std::atomic<int64_t>& errors)
    : store_(store), errors_(errors) {
  int files = 0;
  ReportUnmarked([&] { return ++files <= kFilesAtStart; });
  thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
}

void StoreSweeper::Run(const std::stop_token& stop) {
  std::chrono::nanoseconds rested_at = ThreadCpuTime();
  const auto go_on = [&] {
    if (const auto worked = ThreadCpuTime() - rested_at; worked >= kSweepSlice) {
      SleepFor(worked * kRestFactor, stop);
      rested_at = ThreadCpuTime();
    }
    return !stop.stop_requested();
  };
  for (std::chrono::seconds pause = kFirstSweep; SleepFor(pause, stop); pause = kSweepGrace) {
    if (const absl::Status swept = store_.Sweep(kSweepGrace, go_on); !swept.ok()) {
      LOG(WARNING) << "cannot clear away what dead writers left: " << swept.message();
    }
    if (go_on()) ReportUnmarked(go_on);
  }
}

void StoreSweeper::ReportUnmarked(store::Store::GoOn go_on) {
  const auto unmarked = store_.FindUnmarked(go_on);
  if (!unmarked.ok()) LOG(WARNING) << "cannot examine the store: " << unmarked.status().message();
  if (!unmarked.ok() || unmarked->empty()) return;
  ++errors_;
  for (const store::WeightInfo& info : *unmarked | std::views::take(kFilesInReport)) {
    LOG(WARNING) << "weights/" << info.id << ".safetensors"
                 << (info.name.empty() ? "" : absl::StrCat(", named ", Quoted(info.name), ","))
                 << " has no marker in " << (info.name.empty() ? "requests/" : "names/");
  }
  LOG(ERROR) << "at least " << unmarked->size()
             << " weight files in --store have no marker, so they are kept but not served; if the "
                "store is a copy, copy it again with its empty files, or run `quantctl store check "
                "--repair` on it";
}

}  // namespace quantd::engine
