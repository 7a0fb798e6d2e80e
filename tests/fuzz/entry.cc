// libFuzzer's entry point. The build compiles it once for each function of targets.h.

#include <cstddef>

#include "tests/fuzz/targets.h"

#ifndef QUANTD_FUZZ_TARGET
#define QUANTD_FUZZ_TARGET Codecs
#endif

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  quantd::fuzz::QUANTD_FUZZ_TARGET({data, size});
  return 0;
}
