// Stands in for libnvidia-ml.so.1. It knows one GPU, which has a power limit only with
// $FAKE_NVML_LIMIT.

#include <cstdlib>
#include <cstring>

namespace {

constexpr int kSuccess = 0;
constexpr int kUninitialized = 1;
constexpr int kInvalidArgument = 2;
constexpr int kNotSupported = 3;
constexpr int kNotFound = 6;

bool is_initialized = false;
int the_gpu = 0;

int Answer(const void* gpu, unsigned* place, unsigned value) {
  if (gpu != &the_gpu) return kInvalidArgument;
  *place = value;
  return kSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvmlInit_v2() {
  is_initialized = true;
  return kSuccess;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, void** gpu) {
  if (!is_initialized) return kUninitialized;
  if (std::strcmp(uuid, "GPU-00112233-4455-6677-8899-aabbccddeeff") != 0) return kNotFound;
  *gpu = &the_gpu;
  return kSuccess;
}

int nvmlDeviceGetUtilizationRates(void* gpu, unsigned* percents) {
  return Answer(gpu, &percents[0], 75) | Answer(gpu, &percents[1], 25);
}

int nvmlDeviceGetPowerUsage(void* gpu, unsigned* milliwatts) {
  return Answer(gpu, milliwatts, 312'500);
}

int nvmlDeviceGetEnforcedPowerLimit(void* gpu, unsigned* milliwatts) {
  if (std::getenv("FAKE_NVML_LIMIT") == nullptr) return kNotSupported;
  return Answer(gpu, milliwatts, 700'000);
}

int nvmlDeviceGetTemperature(void* gpu, int sensor, unsigned* celsius) {
  return sensor == 0 ? Answer(gpu, celsius, 61) : kInvalidArgument;
}
}
// NOLINTEND(readability-identifier-naming)
