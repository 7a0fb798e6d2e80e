// Activations of another type than the one that tensor cores multiply in.
//
// Each number is split into 16-bit *limbs* that add up to it, and a token's limbs are multiplied as
// consecutive rows. Their float32 sums are then added. All pointers are to device memory.

#pragma once

#include "kernels/cuda/gemm/activations.h"
#include "kernels/cuda/layout/slab_layout.h"

namespace quantd::cuda {

// What the split leaves for the addition, for each token.
struct alignas(8) LimbScale {
  float factor;  // Undoes the power of two that brought the token into the limbs' range.
  // Float16 limbs drop the last bits of numbers far below the token's largest. A sum above this
  // magnitude cannot have suffered from that. NaN for a token that is not finite.
  float least_sure_sum;
};

struct LimbArgs {
  int limbs = 0;
  bool marks_nonfinite_rows = false;
  float largest_weight = 0;     // No operand of the weight exceeds it.
  LimbScale* scales = nullptr;  // [m]
};

// Writes m * limbs rows of args.operands, in the weight's order of inputs.
cudaError_t SplitIntoLimbs(const ActivationArgs& args, const LimbArgs& limbs, Launcher launcher);

// The sums of the limbs of some consecutive tokens.
struct LimbSums {
  const float* sums = nullptr;  // [tokens * limbs, n]
  int first_token = 0;
  int tokens = 0;
};

// Adds them, and applies `epilogue`, which is that of all tokens. A sum that overflowed or is not
// sure is computed again from x itself, without tensor cores.
cudaError_t AddLimbSums(const LimbSums& sums, const ActivationArgs& args, const LimbArgs& limbs,
                        const SlabMatrix& w, const Epilogue& epilogue, Launcher launcher);

}  // namespace quantd::cuda
