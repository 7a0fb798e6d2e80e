// How a weight lies in GPU memory. The arrangement is private: it is never stored or sent.
//
//   panel   up to 64 rows: its slabs in a row, so that reading it is one linear stream
//   slab    what a warp multiplies in one step: units of codes, then 2:4 metadata, then scales
//   strip   the 16 rows of a panel that one mma.sync takes
//   unit    32 bytes of each row of a strip: one 16-byte load for each lane of a warp, in the order
//           in which mma.sync wants its A operand
//
// An instruction gives four lanes two of its rows. Strips are interleaved so that all the rows
// which those lanes get from a panel are consecutive: their scales are one load, their results one
// store.
//
// The index functions here are the only description of it. The packer and the plain kernel call
// them, and the tensor-core kernel's plain loads are tested against them.

#pragma once

#include <cstdint>

#include "formats/decode.h"

namespace quantd::cuda {

inline constexpr int kStripRows = 16;
inline constexpr int kMaxStrips = 4;
inline constexpr int kUnitBytes = 512;
// The bytes of one row that one mma.sync takes from its A operand.
inline constexpr int kFragmentRowBytes = 32;
// Block-sparse panels list their live inputs in runs of the smallest block.
inline constexpr int kRunInputs = 16;

// Where in each half of a word the e2m1 code of a register has its three bits of magnitude, and its
// sign. Those of registers 0 and 1 are as far apart as in a float16. The others fill the gaps.
QUANTD_HD constexpr int E2m1MagnitudeBit(int reg) { return (reg < 2 ? 9 : 12) - 8 * (reg % 2); }
QUANTD_HD constexpr int E2m1SignBit(int reg) { return (reg < 2 ? 15 : 8) - 8 * (reg % 2); }

struct SlabLayout {
  int code_bits = 4;
  int operand_bytes = 2;  // Of the type that codes are decoded to.
  bool two_of_four = false;
  bool block_sparse = false;
  bool for_warpgroups = false;
  bool picks_from_tables = false;  // Whether 4-bit codes lie in order, to serve as byte indices.
  bool splits_signs = false;       // Whether they are e2m1, whose signs lie apart.
  bool swizzles_rows = false;      // Whether wgmma can read its 8-bit codes from shared memory.
  int strips = kMaxStrips;
  int param_bytes = 0;   // Of one scale; 0 if the codes need none.
  int param_planes = 0;  // 1 for scales, 2 with zero points or offsets.
  int param_shift = 0;   // A row has one scale for every 2^param_shift inputs.

  QUANTD_HD constexpr int rows() const { return strips * kStripRows; }
  QUANTD_HD constexpr int lane_rows() const { return 2 * strips; }
  // The units of a strip in a slab, which then spans 128 inputs at the most. TMA does
  // best with 128 bytes or more of each token, but a slab must lie within a block of 64.
  QUANTD_HD constexpr int depth() const {
    if (code_bits == 4) return two_of_four ? 1 : 2;
    return !for_warpgroups || two_of_four || (block_sparse && code_bits == 8) ? 2 : 4;
  }

  // Of one row. Codes are counted as they are stored; with 2:4 each stands for two inputs.
  QUANTD_HD constexpr int fragment_codes() const { return kFragmentRowBytes / operand_bytes; }
  QUANTD_HD constexpr int unit_codes() const { return 8 * kUnitBytes / kStripRows / code_bits; }
  QUANTD_HD constexpr int slab_codes() const { return depth() * unit_codes(); }
  QUANTD_HD constexpr int slab_inputs() const { return slab_codes() * (two_of_four ? 2 : 1); }

  QUANTD_HD constexpr int meta_offset() const { return depth() * strips * kUnitBytes; }
  QUANTD_HD constexpr int params_offset() const {
    return meta_offset() + (two_of_four ? rows() * slab_codes() / 4 : 0);
  }
  QUANTD_HD constexpr int plane_bytes() const { return rows() * param_bytes; }
  // Where the scales for an input of the slab start. Zero points or offsets follow them.
  QUANTD_HD constexpr int ParamOffset(int input) const {
    return params_offset() + (input >> param_shift) * param_planes * plane_bytes();
  }
  QUANTD_HD constexpr int slab_bytes() const { return ParamOffset(slab_inputs()); }

  // The first bit, within its slab, of a row's `column`-th stored code. With splits_signs, that of
  // its magnitude or of its `sign`.
  QUANTD_HD constexpr int CodeBit(int row, int column, bool sign = false) const {
    if (swizzles_rows) {
      // Rows of 128 bytes, in the order in which a warpgroup takes them, swizzled as by TMA.
      const int place = row / 16 * 16 + row % 2 * 8 + row % 8 / 2 * 2 + row / 8 % 2;
      return 8 * (128 * place + (column ^ 16 * (place % 8)));
    }
    const int unit = column / unit_codes() * strips + row % lane_rows() / 2;
    const int fragment = column % unit_codes() / fragment_codes();
    const int byte = column % fragment_codes() * operand_bytes;
    // Where mma.sync wants it: a lane, one of four registers, and an element of that.
    const int lane = 4 * (row / lane_rows()) + byte % 16 / 4;
    const int reg = 2 * (byte / 16) + row % 2;
    const int element = byte % 4 / operand_bytes;

    int bit = 32 * reg + element * code_bits;
    if (sign && picks_from_tables) {
      bit = 64 * fragment + 32 * (reg / 2) + 8 * element + (reg % 2 == 0 ? 7 : 3);
    } else if (splits_signs && !picks_from_tables) {
      bit = 32 * fragment + (sign ? E2m1SignBit(reg) : E2m1MagnitudeBit(reg)) + 16 * element;
    } else if (code_bits == 4 && operand_bytes == 2) {
      bit = 32 * fragment + 4 * reg + 16 * element;  // One mask yields a register's two halves.
    } else if (code_bits == 8 && operand_bytes == 2) {
      bit = 64 * fragment + 32 * (reg / 2) + 8 * (reg % 2) + 16 * element;
    } else if (picks_from_tables) {
      bit = 64 * fragment + 16 * reg + 4 * element;
    } else if (code_bits == 4) {
      bit = 64 * fragment + 32 * (reg / 2) + 8 * element + 4 * (reg % 2);
    }
    return 8 * (unit * kUnitBytes + 16 * lane) + bit;
  }

  // The first bit of the four that say which two of a row's `quad`-th four inputs are kept.
  QUANTD_HD constexpr int MetaBit(int row, int quad) const {
    const int fragment_quads = fragment_codes() / 2;
    const int fragment = quad / fragment_quads;
    const int second_half = quad % fragment_quads / (fragment_quads / 2);
    const int strip = row % lane_rows() / 2;
    // In 16 bits a lane pair supplies a strip, so one register serves two; in 8 bits all lanes do.
    const bool wide = operand_bytes == 2;
    const int regs = wide ? strips / 2 : strips;
    const int reg = wide ? strip / 2 : strip;
    const int lane = 4 * (row / lane_rows()) +
                     (wide ? 2 * (strip % 2) + second_half : 2 * second_half + row % 2);
    const int bit = 4 * (quad % (fragment_quads / 2)) + (wide ? 16 * (row % 2) : 0);
    return 8 * meta_offset() + 32 * ((32 * fragment + lane) * regs + reg) + bit;
  }

  // Whether a pair of rows has its scales for kMaxStrips fragments together. A warp of a warpgroup
  // has one strip, and would otherwise load two bytes for each fragment.
  QUANTD_HD constexpr bool bundles_params() const {
    return for_warpgroups && splits_signs && 1 << param_shift == fragment_codes();
  }

  // The first bit of a row's scale (plane 0), or of its zero point or offset (plane 1).
  QUANTD_HD constexpr int ParamBit(int row, int input, int plane) const {
    if (bundles_params()) {
      const int bundled = input / fragment_codes() % kMaxStrips;
      const int first = ParamOffset(input) - bundled * plane_bytes();
      return 8 * (first + 2 * (row / 2 * kMaxStrips + bundled) + row % 2);
    }
    return 8 * (ParamOffset(input) + plane * plane_bytes() + row * param_bytes);
  }
};

// Decoders turn a 4-bit code into this plus the code, in a row's type, without arithmetic. Zero
// points are stored with the same amount added, so that one subtraction removes both.
QUANTD_HD constexpr int CodeBias(DType float_type, int row) {
  if (float_type == DType::kFloat16) return row % 2 == 0 ? 1024 : 64;
  return float_type == DType::kBFloat16 ? 128 : 0;
}

// The same for an 8-bit code.
QUANTD_HD constexpr int ByteBias(DType float_type) {
  if (float_type == DType::kFloat16) return 1024;
  return float_type == DType::kBFloat16 ? -128 : 0;
}

// An NVFP4 block scale is stored as bits 14..7 of float16(scale * 2^kE2m1ScaleShift), which hold it
// exactly: that is never subnormal, so decoders can widen it with a shift.
inline constexpr int kE2m1ScaleShift = 7;

// Which of 32 places along a block-sparse panel have a slab.
struct alignas(8) LiveSlabs {
  uint32_t mask;
  uint32_t first;  // The index of the first of them in the matrix.
};

// The most weights that one launch multiplies by.
inline constexpr int kMostStacked = 3;

// Lets several weights of one layout pass for one, though each has its own memory. From the first
// panel of each later one on, slabs lie so many bytes from where a single weight would have them.
struct PanelGaps {
  int panels[kMostStacked - 1] = {INT32_MAX, INT32_MAX};
  int64_t bytes[kMostStacked - 1] = {};

  QUANTD_HD int64_t At(int panel) const {
    return panel >= panels[1] ? bytes[1] : panel >= panels[0] ? bytes[0] : 0;
  }
};

// A matrix in slabs, in device memory (or in host memory, for tests).
struct SlabMatrix {
  SlabLayout layout;
  Scheme scheme;
  DType float_type = DType::kFloat16;
  int64_t n = 0;            // With experts, of each.
  int experts = 0;          // Their panels follow each other. 0 for a matrix without.
  int slabs_per_panel = 0;  // For block sparsity, the mean.
  int k_slabs = 0;          // How many slabs a panel has or, but for its zero blocks, would have.
  uint32_t* words = nullptr;
  // For block sparsity: the first slab of each panel, and one more for the end.
  const int32_t* panel_starts = nullptr;
  // For block sparsity: which run of kRunInputs inputs each run of a slab holds; -1 for padding.
  const int32_t* runs = nullptr;
  // For warpgroups, whose blocks hold whole slabs: the same again by place, [panel][place / 32].
  const LiveSlabs* live = nullptr;
  PanelGaps gaps;  // None under block sparsity.

  QUANTD_HD int64_t panels() const { return CeilDiv(n, layout.rows()); }
  QUANTD_HD SlabMatrix OfExpert(int expert) const {
    SlabMatrix own = *this;
    own.experts = 0;
    own.words += expert * panels() * slabs_per_panel * (layout.slab_bytes() / 4);
    return own;
  }
  QUANTD_HD int64_t FirstSlab(int64_t panel) const {
    return panel_starts != nullptr ? panel_starts[panel] : panel * slabs_per_panel;
  }
  QUANTD_HD int SlabCount(int64_t panel) const {
    return static_cast<int>(FirstSlab(panel + 1) - FirstSlab(panel));
  }
  QUANTD_HD uint32_t* Slab(int64_t panel, int slab) const {
    return words + (FirstSlab(panel) + slab) * (layout.slab_bytes() / 4) +
           gaps.At(static_cast<int>(panel)) / 4;
  }
  // The column of the activations that meets an input of a slab; negative for padding.
  QUANTD_HD int ColumnOf(int64_t panel, int slab, int input) const {
    if (runs == nullptr) return slab * layout.slab_inputs() + input;
    const int64_t position = (FirstSlab(panel) + slab) * layout.slab_inputs() + input;
    return runs[position / kRunInputs] * kRunInputs + input % kRunInputs;
  }
};

}  // namespace quantd::cuda
