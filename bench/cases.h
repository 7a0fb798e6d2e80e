// What can be measured, and what a measurement is.

#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kernels/cuda/plan/tiling.h"
#include "ops/quantize_call.h"

namespace quantd::bench {

struct Case {
  std::string name;
  QuantizeOptions options;
  DType x_type = DType::kFloat16;
};

inline std::vector<Case> AllCases() {
  const auto two_of_four = [](const char* preset) {
    return QuantizeOptions{.scheme = {.name = preset, .sparsity = Sparsity::kTwoOfFour}};
  };
  const auto half_the_blocks = [](const char* preset) {
    return QuantizeOptions{.scheme = {.name = preset, .sparsity = Sparsity::kBlock},
                           .prune_share = 0.5};
  };
  const QuantizeOptions float32_scales{.scheme = {"w4a16", 128}, .scale_dtype = DType::kFloat32};
  return {
      {"w4a16", {{"w4a16", 128}}},
      {"w4a16-bfloat16",
       {.scheme = {"w4a16", 128}, .scale_dtype = DType::kBFloat16},
       DType::kBFloat16},
      {"w4a16-zeros", {{"w4a16", 128, false}}},
      {"w4a16-2of4", two_of_four("w4a16")},
      {"w4a8-channel", {{"w4a8", kPerChannel}}},
      {"w4a8", {{"w4a8", 128}}},
      {"w4afp8", {{"w4afp8", 128}}},
      {"nvfp4a16", {{"nvfp4a16"}}},
      {"nvfp4", {{"nvfp4"}}},
      {"mxfp4", {{"mxfp4"}}},
      {"mxfp4afp8", {{"mxfp4afp8"}}},
      {"mxfp4afp8-spans", {{.name = "mxfp4afp8", .input_group_size = kFp8BlockSize}}},
      {"w8a16", {{"w8a16", 128}}},
      {"fp8", {{"fp8", kPerChannel}}},
      {"fp8-squares", {{"fp8", kFp8BlockSize}}},
      {"w8a8", {{"w8a8"}}},
      {"w8a8-2of4", two_of_four("w8a8")},
      {"w8a8-block", half_the_blocks("w8a8")},
      {"w16a16", {{"w16a16"}}},
      {"w16a16-2of4", two_of_four("w16a16")},
      {"w16a16-block", half_the_blocks("w16a16")},
      {"x-bfloat16", {{"w4a16", 128}}, DType::kBFloat16},
      {"x-float32", {{"w4a16", 128}}, DType::kFloat32},
      {"scale-float32", float32_scales},
      {"all-float32", float32_scales, DType::kFloat32},
  };
}

// `name` is one of them.
inline Case CaseNamed(const std::string& name) {
  const std::vector<Case> cases = AllCases();
  return *std::ranges::find(cases, name, &Case::name);
}

struct PlanTime {
  cuda::TilePlan plan;
  double microseconds;
};

// One case at one size. Times are in microseconds.
struct Cell {
  std::string name;
  std::string kernel;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t weight_bytes = 0;
  // As in cuda::TunedPlan.
  struct {
    int slab_bytes;
    int64_t panels;
    int k_slabs;
    int64_t tokens;
  } key{};
  int slabs_per_panel = 0;
  cuda::TilePlan plan;
  double gemm = 0;
  double chained = 0;  // The same if each launch may start before the one ahead has ended.
  double call = 0;     // `gemm` with the quantizing or checking of the activations before it.
  double prepare = 0;  // That alone, and a device copy of as many bytes.
  double copy = 0;
  double cublas = 0;
  double read = 0;  // Streaming weight_bytes.
  std::vector<PlanTime> sweep;
};

}  // namespace quantd::bench
