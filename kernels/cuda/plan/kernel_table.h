// Which GPU kernel multiplies by which scheme. Pure functions, which need no GPU.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/dtype.h"
#include "formats/scheme.h"
#include "kernels/cuda/layout/mxfp4_range.h"

namespace quantd {

enum class Mainloop : uint8_t {
  kWarp,       // mma.sync on the slab layout: kernels/cuda/gemm/sm80.
  kWarpgroup,  // wgmma on the slab layout: kernels/cuda/gemm/sm90.
  kFp4,        // Block-scaled FP4 through CUTLASS: kernels/sm100.
  kPlain,      // float32 or int32 arithmetic without tensor cores, on the slab layout.
};

// A row of the table. Its name is what replies, metrics and --disable-kernels call it.
struct Kernel {
  std::string_view name;
  Preset preset = Preset::kW4a16;
  Sparsity sparsity = Sparsity::kDense;
  Mainloop mainloop = Mainloop::kPlain;
  // As FamilyOf gives them. They are listed, since newer ones drop instructions or emulate them
  // slowly.
  std::span<const int> families;
  bool native = true;  // False if quantized activations are widened to float16.
  // Over at most how many inputs it leaves a sum to FP8 tensor cores, which keep fewer bits than
  // float32.
  int fp8_sum_inputs = 0;
  bool scales_sums = false;         // Whether it is for the schemes of ScalesInputsInSpans.
  bool has_float32_scales = false;  // Whether the weight's scales go on the sums, in float32.

  // Whether its accumulators are added to totals, and whether they are scaled on the way.
  bool keeps_totals() const { return fp8_sum_inputs > 0 || scales_totals(); }
  bool scales_totals() const { return scales_sums || has_float32_scales; }
  bool is_tiled() const { return mainloop == Mainloop::kWarp || mainloop == Mainloop::kWarpgroup; }
};

// The first compute capability of those that run the same kernels; 0 for an unknown one.
int FamilyOf(int capability);

// The tensor-core kernels, the preferred ones first.
std::span<const Kernel> Kernels();

// The kernel that serves whatever no other does.
const Kernel& PlainKernel();

// What a kernel for MXFP4 narrows its scales to. Empty if it takes them as they are.
std::optional<cuda::Mxfp4Range> Mxfp4RangeOf(const Kernel& kernel);

// `float_type` is Quantized::float_type(), and `scale_spread` is Mxfp4ScaleSpread.
const Kernel& ChooseKernel(const Scheme& scheme, DType float_type, int capability,
                           std::span<const std::string> disabled = {}, int scale_spread = 0);

// The choice for the weights that `kernel` is for.
const Kernel& ChooseKernelLike(const Kernel& kernel, int capability,
                               std::span<const std::string> disabled);

// The schemes that have a tensor-core kernel on other GPUs, but none here.
std::vector<std::string> SchemesLeftToPlainKernel(int capability,
                                                  std::span<const std::string> disabled);

// The type in which `kernel` takes activations of type `x_type`. For NVFP4 codes it is kUInt8.
DType OperandType(const Kernel& kernel, Preset preset, DType float_type, DType x_type);

// Tensor cores want both operands in one type. This is as how many rows of that type they take
// each row of x; 0 if it is of that type, or is quantized. Three limbs take four rows.
int LimbRows(const Kernel& kernel, Preset preset, DType float_type, DType x_type);

// Kernel::fp8_sum_inputs of the kernel of that name; 0 for one that is not in the table.
int Fp8SumInputs(std::string_view name);

// The most shared memory that a block can have on such a GPU; 0 for an unknown one.
int SharedMemoryLimit(int capability);

// One cell of the matrix of schemes by architectures.
struct KernelSupport {
  Preset preset;
  Sparsity sparsity;
  int compute_capability;
  std::string_view kernel;
  bool native;           // False if activations are widened to float16.
  bool run_on_hardware;  // False if the code was only compiled for this architecture.
};

std::vector<KernelSupport> SupportMatrix();

}  // namespace quantd
