#include "kernels/kernel_table.h"

#include <algorithm>
#include <utility>

#include "formats/presets.h"

namespace quantd {
namespace {

using enum Preset;
using enum Sparsity;
using enum Mainloop;

constexpr int kFromAmpere[] = {80, 86, 87, 89, 90, 100, 103, 120, 121};
// Hopper and sm100 accept FP8 mma.sync, but expand it to conversions and float16 products.
constexpr int kWithFp8Mma[] = {89, 120, 121};
constexpr int kSm90[] = {90};
constexpr int kSm100[] = {100};
constexpr int kSm120[] = {120};

constexpr int kListedCapabilities[] = {80, 86, 89, 90, 100, 120};
constexpr int kTestedCapability = 90;

constexpr int kManyTokens = 1024;
constexpr int kWarpgroupRows = 64;

constexpr Kernel kKernels[] = {
    {"sm100_nvfp4", kNvfp4, kDense, kFp4, kSm100, true},
    {"sm120_nvfp4", kNvfp4, kDense, kFp4, kSm120, true},
    {"sm90_w4a16", kW4a16, kDense, kWarpgroup, kSm90, true},
    {"sm90_w4a16_2of4", kW4a16, kTwoOfFour, kWarpgroup, kSm90, true},
    {"sm90_w4a8", kW4a8, kDense, kWarpgroup, kSm90, true},
    {"sm90_w4afp8_long_sums", kW4afp8, kDense, kWarpgroup, kSm90, true, kManyTokens, kAllInputs},
    {"sm90_w4afp8", kW4afp8, kDense, kWarpgroup, kSm90, true, 0, 512},
    {"sm90_fp8_long_sums", kFp8, kDense, kWarpgroup, kSm90, true, kManyTokens, kAllInputs},
    {"sm90_fp8", kFp8, kDense, kWarpgroup, kSm90, true, 0, 512},
    {"sm90_fp8_squares", kFp8, kDense, kWarpgroup, kSm90, true, 0, kFp8BlockSize, true},
    {"sm90_w8a16", kW8a16, kDense, kWarpgroup, kSm90, true},
    {"sm90_w8a16_2of4", kW8a16, kTwoOfFour, kWarpgroup, kSm90, true},
    {"sm90_mxfp4", kMxfp4, kDense, kWarpgroup, kSm90, true},
    {"sm90_nvfp4", kNvfp4, kDense, kWarpgroup, kSm90, false},
    {"sm90_nvfp4a16", kNvfp4a16, kDense, kWarpgroup, kSm90, true},
    {"sm90_w8a8", kW8a8, kDense, kWarpgroup, kSm90, true},
    {"sm90_w8a8_2of4", kW8a8, kTwoOfFour, kWarpgroup, kSm90, true},
    {"sm90_w8a8_block", kW8a8, kBlock, kWarpgroup, kSm90, true},
    {"sm90_w16a16", kW16a16, kDense, kWarpgroup, kSm90, true},
    {"sm90_w16a16_2of4", kW16a16, kTwoOfFour, kWarpgroup, kSm90, true},
    {"sm90_w16a16_block", kW16a16, kBlock, kWarpgroup, kSm90, true},
    {"sm89_w4afp8", kW4afp8, kDense, kWarp, kWithFp8Mma, true, 0, 32},
    {"sm89_fp8", kFp8, kDense, kWarp, kWithFp8Mma, true, 0, 32},
    {"sm80_w4a16", kW4a16, kDense, kWarp, kFromAmpere, true},
    {"sm80_w4a16_2of4", kW4a16, kTwoOfFour, kWarp, kFromAmpere, true},
    {"sm80_w4a8", kW4a8, kDense, kWarp, kFromAmpere, true},
    {"sm80_w4afp8", kW4afp8, kDense, kWarp, kFromAmpere, false},
    {"sm80_fp8", kFp8, kDense, kWarp, kFromAmpere, false},
    {"sm80_fp8_squares", kFp8, kDense, kWarp, kFromAmpere, false, 0, 0, true},
    {"sm80_w8a16", kW8a16, kDense, kWarp, kFromAmpere, true},
    {"sm80_w8a16_2of4", kW8a16, kTwoOfFour, kWarp, kFromAmpere, true},
    {"sm80_mxfp4", kMxfp4, kDense, kWarp, kFromAmpere, true},
    {"sm80_nvfp4", kNvfp4, kDense, kWarp, kFromAmpere, false},
    {"sm80_nvfp4a16", kNvfp4a16, kDense, kWarp, kFromAmpere, true},
    {"sm80_w8a8", kW8a8, kDense, kWarp, kFromAmpere, true},
    {"sm80_w8a8_2of4", kW8a8, kTwoOfFour, kWarp, kFromAmpere, true},
    {"sm80_w8a8_block", kW8a8, kBlock, kWarp, kFromAmpere, true},
    {"sm80_w16a16", kW16a16, kDense, kWarp, kFromAmpere, true},
    {"sm80_w16a16_2of4", kW16a16, kTwoOfFour, kWarp, kFromAmpere, true},
    {"sm80_w16a16_block", kW16a16, kBlock, kWarp, kFromAmpere, true},
};

// It serves every scheme, so its preset and sparsity mean nothing.
constexpr Kernel kPlainKernel = {"cuda_plain", kW4a16, kDense, kPlain, kFromAmpere, false};

// Those that some size of group or block, and some number of tokens, lead to.
std::vector<const Kernel*> KernelsFor(Preset preset, Sparsity sparsity, int capability) {
  std::vector<const Kernel*> kernels;
  for (const int group_size : {kFp8BlockSize, kPerChannel}) {
    for (const auto& [tokens, block_size] : {std::pair(1, 0), {kManyTokens, kWarpgroupRows}}) {
      const Scheme scheme{preset, group_size, true, sparsity, block_size};
      const Kernel* kernel = &ChooseKernel(scheme, DType::kFloat16, capability, {}, tokens);
      if (std::ranges::count(kernels, kernel) == 0) kernels.push_back(kernel);
    }
  }
  return kernels;
}

}  // namespace

std::span<const Kernel> Kernels() { return kKernels; }

const Kernel& PlainKernel() { return kPlainKernel; }

const Kernel& ChooseKernel(const Scheme& scheme, DType float_type, int capability,
                           std::span<const std::string> disabled, int64_t tokens) {
  // These weights are float32 numbers, which tensor cores would have to round.
  if (IsWeightOnlyInteger(scheme.preset) && float_type == DType::kFloat32) return kPlainKernel;
  const auto serves = [&](const Kernel& kernel) {
    const bool too_fine = scheme.sparsity == kBlock && kernel.mainloop == kWarpgroup &&
                          scheme.block_size < kWarpgroupRows;
    return kernel.preset == scheme.preset && kernel.sparsity == scheme.sparsity && !too_fine &&
           kernel.scales_sums == (scheme.preset == kFp8 && scheme.grouped()) &&
           std::ranges::count(kernel.capabilities, capability) > 0 &&
           std::ranges::count(disabled, kernel.name) == 0;
  };
  const Kernel* for_few = std::ranges::find_if(
      kKernels, [&](const Kernel& kernel) { return serves(kernel) && kernel.least_tokens == 0; });
  if (for_few == std::end(kKernels)) return kPlainKernel;
  // That one settles the layout.
  return *std::find_if(std::begin(kKernels), for_few, [&](const Kernel& kernel) {
    return serves(kernel) && tokens >= kernel.least_tokens && kernel.mainloop == for_few->mainloop;
  });
}

bool TakesInput(const Kernel& kernel, DType float_type, DType x_type) {
  if (kernel.mainloop == kPlain || ActivationTypeOf(kernel.preset) != ActivationType::kFloat)
    return true;
  // An e2m1 code times its scale is exact in both 16-bit types.
  if (CodeTypeOf(kernel.preset) == CodeType::kE2m1) return x_type != DType::kFloat32;
  return x_type == float_type;
}

DType OperandType(const Kernel& kernel, Preset preset, DType x_type) {
  switch (ActivationTypeOf(preset)) {
    case ActivationType::kInt8:
      return DType::kInt8;
    case ActivationType::kE4m3:
      return kernel.native ? DType::kE4m3 : DType::kFloat16;
    case ActivationType::kNvfp4:
      return kernel.native ? DType::kUInt8 : DType::kFloat16;
    default:
      return x_type;
  }
}

int Fp8SumInputs(std::string_view name) {
  const Kernel* kernel = std::ranges::find(kKernels, name, &Kernel::name);
  return kernel != std::end(kKernels) ? kernel->fp8_sum_inputs : 0;
}

int SharedMemoryLimit(int capability) {
  constexpr int kKiB = 1024;
  switch (capability) {
    case 80:
    case 87:
      return 163 * kKiB;
    case 86:
    case 89:
    case 120:
    case 121:
      return 99 * kKiB;
    case 90:
    case 100:
    case 103:
      return 227 * kKiB;
    default:
      return 0;
  }
}

std::vector<KernelSupport> SupportMatrix() {
  std::vector<KernelSupport> cells;
  for (const PresetInfo& info : Presets()) {
    std::vector<Sparsity> sparsities = {kDense};
    sparsities.insert(sparsities.end(), info.sparsities.begin(), info.sparsities.end());
    for (const Sparsity sparsity : sparsities) {
      for (const int capability : kListedCapabilities) {
        const bool has_run = capability == kTestedCapability;
        for (const Kernel* kernel : KernelsFor(info.preset, sparsity, capability)) {
          cells.push_back(
              {info.preset, sparsity, capability, kernel->name, kernel->native, has_run});
        }
      }
    }
  }
  return cells;
}

}  // namespace quantd
