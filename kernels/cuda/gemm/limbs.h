// Activations of another type than the one that tensor cores multiply in.
//
// Each number is split into 16-bit *limbs* that add up to it, and a token's limbs are multiplied as
// consecutive rows. The epilogue adds their float32 sums. All pointers are to device memory.

#pragma once

#include "kernels/cuda/gemm/activations.h"
#include "kernels/cuda/layout/slab_layout.h"

namespace quantd::cuda {

// The second of two float16 limbs is enlarged by this, to the range of the first.
inline constexpr float kFloat16Boost = 0x1p11F;

struct LimbArgs {
  int limbs = 0;  // As LimbRows gives them.
  bool marks_nonfinite_rows = false;
  float largest_weight = 0;   // No operand of the weight exceeds it.
  bool may_overflow = false;  // Whether a sum can, where that of x itself would not.
  // [m]. Float16 limbs drop the last bits of numbers far below the token's largest. A sum above
  // this magnitude cannot have suffered from that. Negative for a token whose sums need no second
  // look.
  float* least_sure_sums = nullptr;
  float* sieve_bounds = nullptr;  // If any. That of a token whose sums may be unsure is lifted.
};

// Writes m * limbs rows of args.operands, in the weight's order of inputs, and as many token
// scales. Those undo the power of two that brought each token into the limbs' range.
cudaError_t SplitIntoLimbs(const ActivationArgs& args, const LimbArgs& limbs, Launcher launcher);

// After the GEMM: an element of y that overflowed or is not sure is computed again from x itself,
// without tensor cores. `epilogue` is that of the tokens, without limbs, and does not rectify.
cudaError_t RepairLimbSums(const ActivationArgs& args, const LimbArgs& limbs, const SlabMatrix& w,
                           const Epilogue& epilogue, Launcher launcher);

}  // namespace quantd::cuda
