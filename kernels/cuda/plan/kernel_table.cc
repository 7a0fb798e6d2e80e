#include "kernels/cuda/plan/kernel_table.h"

#include <algorithm>
#include <climits>

#include "formats/presets.h"

namespace quantd {
namespace {

using enum Preset;
using enum Sparsity;
using enum Mainloop;

constexpr int kFromAmpere[] = {80, 86, 89, 90, 100, 120};
// Hopper and sm100 accept FP8 mma.sync, but expand it to conversions and float16 products.
constexpr int kWithFp8Mma[] = {89, 120};
constexpr int kSm90[] = {90};
constexpr int kSm100[] = {100};
constexpr int kSm120[] = {120};

constexpr int kTestedCapability = 90;

constexpr int kWarpgroupRows = 64;
constexpr int kWarpgroupInputs = 128;
constexpr int kFinestGroup = 32;

constexpr Kernel kKernels[] = {
    {.name = "sm100_nvfp4", .preset = kNvfp4, .mainloop = kFp4, .families = kSm100},
    {.name = "sm120_nvfp4", .preset = kNvfp4, .mainloop = kFp4, .families = kSm120},
    {.name = "sm90_w4a16", .preset = kW4a16, .mainloop = kWarpgroup, .families = kSm90},
    {.name = "sm90_w4a16_2of4",
     .preset = kW4a16,
     .sparsity = kTwoOfFour,
     .mainloop = kWarpgroup,
     .families = kSm90},
    {.name = "sm90_w4a8", .preset = kW4a8, .mainloop = kWarpgroup, .families = kSm90},
    {.name = "sm90_w4afp8",
     .preset = kW4afp8,
     .mainloop = kWarpgroup,
     .families = kSm90,
     .fp8_sum_inputs = 128},
    {.name = "sm90_fp8",
     .preset = kFp8,
     .mainloop = kWarpgroup,
     .families = kSm90,
     .fp8_sum_inputs = 128},
    {.name = "sm90_fp8_squares",
     .preset = kFp8,
     .mainloop = kWarpgroup,
     .families = kSm90,
     .fp8_sum_inputs = 128,
     .scales_sums = true},
    {.name = "sm90_w8a16", .preset = kW8a16, .mainloop = kWarpgroup, .families = kSm90},
    {.name = "sm90_w8a16_2of4",
     .preset = kW8a16,
     .sparsity = kTwoOfFour,
     .mainloop = kWarpgroup,
     .families = kSm90},
    {.name = "sm90_mxfp4", .preset = kMxfp4, .mainloop = kWarpgroup, .families = kSm90},
    {.name = "sm90_mxfp4afp8",
     .preset = kMxfp4afp8,
     .mainloop = kWarpgroup,
     .families = kSm90,
     .fp8_sum_inputs = 128},
    {.name = "sm90_mxfp4afp8_spans",
     .preset = kMxfp4afp8,
     .mainloop = kWarpgroup,
     .families = kSm90,
     .fp8_sum_inputs = 128,
     .scales_sums = true},
    {.name = "sm90_mxfp4afp8_widened",
     .preset = kMxfp4afp8,
     .mainloop = kWarpgroup,
     .families = kSm90,
     .native = false},
    {.name = "sm90_w4a16_float32",
     .preset = kW4a16,
     .mainloop = kWarpgroup,
     .families = kSm90,
     .has_float32_scales = true},
    {.name = "sm90_w8a16_float32",
     .preset = kW8a16,
     .mainloop = kWarpgroup,
     .families = kSm90,
     .has_float32_scales = true},
    {.name = "sm90_nvfp4",
     .preset = kNvfp4,
     .mainloop = kWarpgroup,
     .families = kSm90,
     .native = false},
    {.name = "sm90_nvfp4a16", .preset = kNvfp4a16, .mainloop = kWarpgroup, .families = kSm90},
    {.name = "sm90_w8a8", .preset = kW8a8, .mainloop = kWarpgroup, .families = kSm90},
    {.name = "sm90_w8a8_2of4",
     .preset = kW8a8,
     .sparsity = kTwoOfFour,
     .mainloop = kWarpgroup,
     .families = kSm90},
    {.name = "sm90_w8a8_block",
     .preset = kW8a8,
     .sparsity = kBlock,
     .mainloop = kWarpgroup,
     .families = kSm90},
    {.name = "sm90_w16a16", .preset = kW16a16, .mainloop = kWarpgroup, .families = kSm90},
    {.name = "sm90_w16a16_2of4",
     .preset = kW16a16,
     .sparsity = kTwoOfFour,
     .mainloop = kWarpgroup,
     .families = kSm90},
    {.name = "sm90_w16a16_block",
     .preset = kW16a16,
     .sparsity = kBlock,
     .mainloop = kWarpgroup,
     .families = kSm90},
    {.name = "sm89_w4afp8",
     .preset = kW4afp8,
     .mainloop = kWarp,
     .families = kWithFp8Mma,
     .fp8_sum_inputs = 32},
    {.name = "sm89_fp8",
     .preset = kFp8,
     .mainloop = kWarp,
     .families = kWithFp8Mma,
     .fp8_sum_inputs = 32},
    {.name = "sm80_w4a16", .preset = kW4a16, .mainloop = kWarp, .families = kFromAmpere},
    {.name = "sm80_w4a16_2of4",
     .preset = kW4a16,
     .sparsity = kTwoOfFour,
     .mainloop = kWarp,
     .families = kFromAmpere},
    {.name = "sm80_w4a16_float32",
     .preset = kW4a16,
     .mainloop = kWarp,
     .families = kFromAmpere,
     .has_float32_scales = true},
    {.name = "sm80_w4a16_float32_2of4",
     .preset = kW4a16,
     .sparsity = kTwoOfFour,
     .mainloop = kWarp,
     .families = kFromAmpere,
     .has_float32_scales = true},
    {.name = "sm80_w4a8", .preset = kW4a8, .mainloop = kWarp, .families = kFromAmpere},
    {.name = "sm80_w4afp8",
     .preset = kW4afp8,
     .mainloop = kWarp,
     .families = kFromAmpere,
     .native = false},
    {.name = "sm80_fp8",
     .preset = kFp8,
     .mainloop = kWarp,
     .families = kFromAmpere,
     .native = false},
    {.name = "sm80_fp8_squares",
     .preset = kFp8,
     .mainloop = kWarp,
     .families = kFromAmpere,
     .native = false,
     .scales_sums = true},
    {.name = "sm80_w8a16", .preset = kW8a16, .mainloop = kWarp, .families = kFromAmpere},
    {.name = "sm80_w8a16_2of4",
     .preset = kW8a16,
     .sparsity = kTwoOfFour,
     .mainloop = kWarp,
     .families = kFromAmpere},
    {.name = "sm80_w8a16_float32",
     .preset = kW8a16,
     .mainloop = kWarp,
     .families = kFromAmpere,
     .has_float32_scales = true},
    {.name = "sm80_w8a16_float32_2of4",
     .preset = kW8a16,
     .sparsity = kTwoOfFour,
     .mainloop = kWarp,
     .families = kFromAmpere,
     .has_float32_scales = true},
    {.name = "sm80_mxfp4", .preset = kMxfp4, .mainloop = kWarp, .families = kFromAmpere},
    {.name = "sm80_mxfp4afp8",
     .preset = kMxfp4afp8,
     .mainloop = kWarp,
     .families = kFromAmpere,
     .native = false},
    {.name = "sm80_mxfp4afp8_spans",
     .preset = kMxfp4afp8,
     .mainloop = kWarp,
     .families = kFromAmpere,
     .native = false,
     .scales_sums = true},
    {.name = "sm80_mxfp4_float32",
     .preset = kMxfp4,
     .mainloop = kWarp,
     .families = kFromAmpere,
     .has_float32_scales = true},
    {.name = "sm80_mxfp4afp8_float32",
     .preset = kMxfp4afp8,
     .mainloop = kWarp,
     .families = kFromAmpere,
     .native = false,
     .has_float32_scales = true},
    {.name = "sm80_mxfp4afp8_spans_float32",
     .preset = kMxfp4afp8,
     .mainloop = kWarp,
     .families = kFromAmpere,
     .native = false,
     .scales_sums = true,
     .has_float32_scales = true},
    {.name = "sm80_nvfp4",
     .preset = kNvfp4,
     .mainloop = kWarp,
     .families = kFromAmpere,
     .native = false},
    {.name = "sm80_nvfp4a16", .preset = kNvfp4a16, .mainloop = kWarp, .families = kFromAmpere},
    {.name = "sm80_w8a8", .preset = kW8a8, .mainloop = kWarp, .families = kFromAmpere},
    {.name = "sm80_w8a8_2of4",
     .preset = kW8a8,
     .sparsity = kTwoOfFour,
     .mainloop = kWarp,
     .families = kFromAmpere},
    {.name = "sm80_w8a8_block",
     .preset = kW8a8,
     .sparsity = kBlock,
     .mainloop = kWarp,
     .families = kFromAmpere},
    {.name = "sm80_w16a16", .preset = kW16a16, .mainloop = kWarp, .families = kFromAmpere},
    {.name = "sm80_w16a16_2of4",
     .preset = kW16a16,
     .sparsity = kTwoOfFour,
     .mainloop = kWarp,
     .families = kFromAmpere},
    {.name = "sm80_w16a16_block",
     .preset = kW16a16,
     .sparsity = kBlock,
     .mainloop = kWarp,
     .families = kFromAmpere},
};

// It serves every scheme, so its preset and sparsity mean nothing.
constexpr Kernel kPlainKernel = {.name = "cuda_plain", .native = false};

int MostScaleSpread(const Kernel& kernel) {
  const std::optional<cuda::Mxfp4Range> range = Mxfp4RangeOf(kernel);
  return range ? range->spread() : INT_MAX;
}

// Those that some size of group or block, or some type or spread of scales, leads to.
std::vector<const Kernel*> KernelsFor(Preset preset, Sparsity sparsity, int capability) {
  std::vector<const Kernel*> kernels;
  for (const int group_size : {kFp8BlockSize, kPerChannel, kFinestGroup}) {
    for (const int block_size : {0, kWarpgroupRows}) {
      const int input_group_size =
          preset == kMxfp4afp8 && group_size == kPerChannel ? kFp8BlockSize : 0;
      const Scheme scheme{preset, group_size, true, sparsity, block_size, input_group_size};
      for (const DType float_type : {DType::kFloat16, DType::kFloat32}) {
        for (const int spread : {0, cuda::kMxfp4AsHalves.spread(), INT_MAX}) {
          const Kernel* kernel = &ChooseKernel(scheme, float_type, capability, {}, spread);
          if (std::ranges::count(kernels, kernel) == 0) kernels.push_back(kernel);
        }
      }
    }
  }
  return kernels;
}

}  // namespace

int FamilyOf(int capability) {
  if (capability == 86 || capability == 89) return capability;
  const int major = capability / 10 * 10;
  return std::ranges::count(kFromAmpere, major) > 0 ? major : 0;
}

std::span<const Kernel> Kernels() { return kKernels; }

const Kernel& PlainKernel() { return kPlainKernel; }

std::optional<cuda::Mxfp4Range> Mxfp4RangeOf(const Kernel& kernel) {
  if (!IsMxfp4(kernel.preset) || kernel.has_float32_scales) return std::nullopt;
  return kernel.fp8_sum_inputs > 0 ? cuda::kMxfp4AsE4m3 : cuda::kMxfp4AsHalves;
}

const Kernel& ChooseKernel(const Scheme& scheme, DType float_type, int capability,
                           std::span<const std::string> disabled, int scale_spread) {
  const bool has_float32_scales =
      IsWeightOnlyInteger(scheme.preset) && float_type == DType::kFloat32;
  const auto serves = [&](const Kernel& kernel) {
    if (kernel.preset != scheme.preset || kernel.sparsity != scheme.sparsity) return false;
    const bool too_fine =
        kernel.mainloop == kWarpgroup &&
        ((scheme.sparsity == kBlock && scheme.block_size < kWarpgroupRows) ||
         (has_float32_scales && scheme.grouped() && scheme.group_size < kWarpgroupInputs));
    const bool takes_scales = IsMxfp4(scheme.preset)
                                  ? scale_spread <= MostScaleSpread(kernel)
                                  : kernel.has_float32_scales == has_float32_scales;
    return !too_fine && kernel.scales_sums == ScalesInputsInSpans(scheme) && takes_scales &&
           std::ranges::count(kernel.families, FamilyOf(capability)) > 0 &&
           std::ranges::count(disabled, kernel.name) == 0;
  };
  const Kernel* kernel = std::ranges::find_if(kKernels, serves);
  return kernel != std::end(kKernels) ? *kernel : kPlainKernel;
}

const Kernel& ChooseKernelLike(const Kernel& kernel, int capability,
                               std::span<const std::string> disabled) {
  const bool is_for_fine_groups = kernel.has_float32_scales && kernel.mainloop == kWarp;
  const Scheme scheme{.preset = kernel.preset,
                      .group_size = is_for_fine_groups ? kFinestGroup : kPerChannel,
                      .sparsity = kernel.sparsity,
                      .input_group_size = kernel.scales_sums ? kFp8BlockSize : 0};
  return ChooseKernel(scheme, kernel.has_float32_scales ? DType::kFloat32 : DType::kFloat16,
                      capability, disabled, MostScaleSpread(kernel));
}

std::vector<std::string> SchemesLeftToPlainKernel(int capability,
                                                  std::span<const std::string> disabled) {
  std::vector<std::string> schemes;
  for (const Kernel& kernel : kKernels) {
    if (kernel.families.data() != kFromAmpere) continue;  // These name each scheme once.
    if (&ChooseKernelLike(kernel, capability, disabled) == &kPlainKernel) {
      schemes.emplace_back(kernel.name.substr(kernel.name.find('_') + 1));
    }
  }
  return schemes;
}

DType OperandType(const Kernel& kernel, Preset preset, DType float_type, DType x_type) {
  switch (ActivationTypeOf(preset)) {
    case ActivationType::kInt8:
      return DType::kInt8;
    case ActivationType::kE4m3:
      return kernel.native ? DType::kE4m3 : DType::kFloat16;
    case ActivationType::kNvfp4:
      return kernel.native ? DType::kUInt8 : DType::kFloat16;
    case ActivationType::kFloat:
      break;
  }
  if (kernel.mainloop == kPlain) return x_type;
  // A sum of bfloat16 numbers could overflow before its scale brought it back into range.
  if (kernel.has_float32_scales) return DType::kFloat16;
  // An e2m1 code times its scale is exact in both 16-bit types.
  const DType type = CodeTypeOf(preset) == CodeType::kE2m1 ? x_type : float_type;
  return type == DType::kFloat32 ? DType::kFloat16 : type;
}

int LimbRows(const Kernel& kernel, Preset preset, DType float_type, DType x_type) {
  const DType limb = OperandType(kernel, preset, float_type, x_type);
  if (ActivationTypeOf(preset) != ActivationType::kFloat || limb == x_type) return 0;
  return (limb == DType::kFloat16 ? 1 : 2) * (x_type == DType::kFloat32 ? 2 : 1);
}

int Fp8SumInputs(std::string_view name) {
  const Kernel* kernel = std::ranges::find(kKernels, name, &Kernel::name);
  return kernel != std::end(kKernels) ? kernel->fp8_sum_inputs : 0;
}

int SharedMemoryLimit(int capability) {
  constexpr int kKiB = 1024;
  switch (FamilyOf(capability)) {
    case 80:
      return 163 * kKiB;
    case 86:
    case 89:
    case 120:
      return 99 * kKiB;
    case 90:
    case 100:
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
      for (const int capability : kFromAmpere) {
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
