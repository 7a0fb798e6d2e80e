// The vectors of one instruction set. Highway includes a source file once for each set, and flips
// HWY_TARGET_TOGGLE in between, so that this guard lets the header in each time.

#if defined(QUANTD_CPU_LANES_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef QUANTD_CPU_LANES_TOGGLE
#undef QUANTD_CPU_LANES_TOGGLE
#else
#define QUANTD_CPU_LANES_TOGGLE
#endif

#include "hwy/highway.h"
#include "kernels/cpu/simd.h"

namespace quantd::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::CappedTag<float, kMaxLanes>;
inline constexpr int64_t kLanes = hn::MaxLanes(Floats());

}  // namespace quantd::cpu::HWY_NAMESPACE

#endif
