// The forms in which the CPU's GEMM holds an extent of the columns of kStripRows rows. Each has an
// At(row, position, part), which is a vector of GemmOperand for a few instructions.

#if defined(QUANTD_CPU_STRIP_WEIGHTS_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef QUANTD_CPU_STRIP_WEIGHTS_TOGGLE
#undef QUANTD_CPU_STRIP_WEIGHTS_TOGGLE
#else
#define QUANTD_CPU_STRIP_WEIGHTS_TOGGLE
#endif

#include <array>
#include <span>

#include "hwy/cache_control.h"
#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

// Extents are powers of two, but for the last. A panel must leave room in the first-level cache.
constexpr int64_t kPanelColumns = 512;
constexpr int64_t kMostExtentColumns = 4096;
constexpr int64_t kMostExpandedColumns = 1024;
constexpr int kMostExtentGroups = 32;
// A band with more rows repays a panel.
constexpr int64_t kMostDecodingRows = int64_t{2} * kTileRows;

// Columns are read a step at a time. With 8 lanes, two vectors of 4-bit codes share their bytes.
constexpr int kStepParts = kLanes == 8 ? 2 : 1;
constexpr int64_t kStep = kStepParts * kLanes;

// Weights from `position` on, that meet consecutive columns of x.
struct Run {
  int64_t first_column;
  int64_t position;
  int64_t count;  // A multiple of kMaxLanes.
};

struct Extent {
  std::array<Run, kPanelColumns / kMaxLanes> runs;
  int run_count = 0;
  int64_t columns = 0;

  void Append(const Run& run) {
    runs[run_count++] = run;
    columns += run.count;
  }
  std::span<Run> Runs() { return std::span(runs).first(run_count); }
  std::span<const Run> Runs() const { return std::span(runs).first(run_count); }
};

struct Panel {
  // The spare cache line spreads the rows over the cache's sets.
  static constexpr int64_t kPitch = kPanelColumns + kMaxLanes;
  alignas(64) float rows[kStripRows * kPitch];

  float* Row(int r) { return &rows[r * kPitch]; }
  HWY_INLINE Vec At(int r, int64_t position, int part) const {
    return hn::Load(Floats(), &rows[r * kPitch + position + part * kLanes]);
  }
  void FetchAhead(int /*r*/, int64_t /*position*/) const {}
};

// Stored codes of kBits each.
template <int kBits>
struct Codes {
  std::array<const uint8_t*, kStripRows> rows;
  // Rows are too short for the hardware to see what comes next. So reading a position fetches the
  // codes that the next strip will need, from this address plus `ahead_pace` for each position.
  uintptr_t ahead;
  int64_t ahead_pace;

  HWY_INLINE void FetchAhead(int r, int64_t position) const {
    if (r != 0) return;
    for (int line = 0; line < CeilDiv(kStep * kBits, 64); ++line) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the end of the codes.
      hwy::Prefetch(reinterpret_cast<const uint8_t*>(ahead + position * ahead_pace + 64 * line));
    }
  }
};

template <DType kType>
struct WideCodes : Codes<8 * SizeOf(kType)> {
  HWY_INLINE Vec At(int r, int64_t position, int part) const {
    return LoadWidened<kType>(this->rows[r] + (position + part * kLanes) * SizeOf(kType));
  }
};

// The codes of w8a16 with scales of kType, or with kE4m3 those of fp8.
template <DType kType>
struct ScaledBytes : Codes<8> {
  int group_shift;
  float scales[kStripRows][kMostExtentGroups];
  float zeros[kStripRows][kMostExtentGroups];

  HWY_INLINE Vec At(int r, int64_t position, int part) const {
    const int64_t group = position >> group_shift;
    return ScaleBytes<kType>(rows[r] + position + part * kLanes,
                             hn::Set(Floats(), scales[r][group]),
                             hn::Set(Floats(), zeros[r][group]));
  }
};

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
