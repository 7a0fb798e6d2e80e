// Telling a machine without a GPU from one whose GPU is unusable. Needs no CUDA.

#pragma once

#include <cstdlib>
#include <filesystem>

#include "absl/status/status.h"

namespace quantd::cuda {

// Whether this process was given an NVIDIA GPU: the driver has a device file for one in `dev`, and
// `visible` does not hide them all.
bool GpuIsPresent(const std::filesystem::path& dev = "/dev",
                  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES"));

// What the CUDA runtime said when it failed to start.
struct StartFailure {
  int error;  // A cudaError_t.
  const char* description;
  int driver_version;  // As cudaDriverGetVersion gives it; 0 if there is no driver library.
  int runtime_version;
  bool gpu_is_present;
};

// OK if the failure only means that there is no GPU; otherwise its cause and the remedy.
absl::Status Diagnose(const StartFailure& failure);

}  // namespace quantd::cuda
