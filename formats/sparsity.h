// The lossless step from the dense plain form to the sparse ones. Nothing here prunes.

#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "formats/quantized.h"

namespace quantd {

// The nibble i0 + 4 * i1 that a quad keeps, given a bit for each of its non-zero positions; 0 if
// there are more than two. Quads with fewer are filled up as PyTorch fills them, so that equal
// matrices have equal plain forms.
QUANTD_HD constexpr uint32_t KeptPositionsFor(uint32_t nonzero_mask) {
  constexpr uint64_t kNibbleByMask = 0x000E0DCE098E498E;
  return (kNibbleByMask >> (4 * nonzero_mask)) & 0xF;
}

// A valid dense matrix with only its non-zero codes stored (-0.0 is zero). `block_size` is as in
// SchemeSpec. InvalidArgument if the scheme has no such sparsity, or a quad of a 2:4 matrix has
// more than two non-zero codes. The result shares all but its codes with `dense`.
absl::StatusOr<Quantized> ToSparse(const Quantized& dense, Sparsity sparsity, int block_size = 0);

}  // namespace quantd
