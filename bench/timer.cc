#include "bench/timer.h"

#include <algorithm>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "bench/probes.h"
#include "devices/cuda/context.h"
#include "formats/status.h"

namespace quantd::bench {
namespace {

using cuda::ToStatus;

constexpr int64_t kColdBytes = 256 << 20;
constexpr int kMostCopies = 1024;
constexpr double kLongLaunchSeconds = 150e-6;
constexpr double kShortestPauseSeconds = 300e-6;

// The pause also lets the host enqueue the work before the clock starts.
absl::StatusOr<double> SecondsAfterPause(cudaStream_t stream, double pause,
                                         absl::FunctionRef<absl::Status()> enqueue) {
  cudaEvent_t start = nullptr;
  cudaEvent_t end = nullptr;
  cudaEventCreate(&start);
  cudaEventCreate(&end);
  const absl::Cleanup destroy = [&] {
    cudaEventDestroy(start);
    cudaEventDestroy(end);
  };
  ABSL_RETURN_IF_ERROR(ToStatus(Pause(std::max(pause, kShortestPauseSeconds), stream), "pausing"));
  cudaEventRecord(start, stream);
  ABSL_RETURN_IF_ERROR(enqueue());
  cudaEventRecord(end, stream);
  ABSL_RETURN_IF_ERROR(ToStatus(cudaEventSynchronize(end), "running a timed kernel"));
  float milliseconds = 0;
  ABSL_RETURN_IF_ERROR(
      ToStatus(cudaEventElapsedTime(&milliseconds, start, end), "reading a clock"));
  return 1e-3 * milliseconds;
}

// The median time of a graph of launch(0) to launch(launches - 1), for each of them.
absl::StatusOr<double> TimeGraph(cudaStream_t stream, int launches, int replays, double pause,
                                 absl::FunctionRef<absl::Status(int)> launch) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  const absl::Cleanup destroy = [&] {
    if (executable != nullptr) cudaGraphExecDestroy(executable);
    if (graph != nullptr) cudaGraphDestroy(graph);
  };
  absl::Status status =
      ToStatus(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "capturing");
  for (int i = 0; i < launches; ++i) status.Update(launch(i));
  status.Update(ToStatus(cudaStreamEndCapture(stream, &graph), "capturing"));
  ABSL_RETURN_IF_ERROR(status);
  ABSL_RETURN_IF_ERROR(ToStatus(cudaGraphInstantiate(&executable, graph, 0), "making a graph"));

  const auto replay = [&] { return ToStatus(cudaGraphLaunch(executable, stream), "replaying"); };
  // A single replay must find its weights cold.
  ABSL_RETURN_IF_ERROR(replays > 1 ? replay()
                                   : ToStatus(cudaGraphUpload(executable, stream), "uploading"));
  std::vector<double> seconds(replays);
  for (double& sample : seconds) {
    ABSL_ASSIGN_OR_RETURN(sample, SecondsAfterPause(stream, pause, replay));
  }
  std::ranges::sort(seconds);
  return 1e6 * seconds[replays / 2] / launches;
}

}  // namespace

int ColdCopies(int64_t size_bytes) {
  return static_cast<int>(std::clamp<int64_t>(CeilDiv(kColdBytes, size_bytes), 2, kMostCopies));
}

absl::StatusOr<double> TimeLaunches(cudaStream_t stream, int copies, int replays,
                                    absl::FunctionRef<absl::Status(int)> launch) {
  ABSL_RETURN_IF_ERROR(launch(0));
  ABSL_ASSIGN_OR_RETURN(const double once,
                        SecondsAfterPause(stream, 0, [&] { return launch(copies - 1); }));
  const int wanted = once > kLongLaunchSeconds ? 6 : 24;
  const int launches = RoundUp(wanted, copies);
  return TimeGraph(stream, launches, replays, 2 * once * launches,
                   [&](int i) { return launch(i % copies); });
}

absl::StatusOr<double> TimeBriefly(cudaStream_t stream, int copies, int& next_copy,
                                   double microseconds,
                                   absl::FunctionRef<absl::Status(int)> launch) {
  constexpr double kWantedMicroseconds = 400;
  const auto launch_next = [&](int) { return launch(next_copy++ % copies); };
  ABSL_RETURN_IF_ERROR(launch_next(0));
  const int launches = std::clamp(static_cast<int>(kWantedMicroseconds / microseconds), 2, 16);
  return TimeGraph(stream, launches, /*replays=*/1, 1e-6 * microseconds * launches, launch_next);
}

}  // namespace quantd::bench
