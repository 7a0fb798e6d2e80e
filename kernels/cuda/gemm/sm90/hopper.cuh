// Named wrappers for what Hopper adds: barriers that count bytes, TMA, and wgmma.

#pragma once

#include <cuda.h>

// For the widths that are no powers of two.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "kernels/cuda/common/half2.cuh"
#include "kernels/cuda/common/mma.cuh"

namespace quantd::cuda::ptx {

// An mbarrier in shared memory.
struct Barrier {
  uint32_t address;

  __device__ void Init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }
  __device__ void Arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  // For an address that InBlock made. A branch here would make the compiler doubt that the lanes of
  // the mainloop stay together.
  __device__ void ArriveInClusterIf(bool arrives) const {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::
            "r"(address),
        "r"(static_cast<uint32_t>(arrives))
        : "memory");
  }
  // The phase then also waits for copies of exactly this many bytes.
  __device__ void ArriveExpecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  // Until the phase of that parity has ended.
  __device__ void Wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        " @!done bra AGAIN; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

__device__ inline void PublishBarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A barrier for the threads of a cluster, in two halves. It orders only shared memory, which saves
// most of a microsecond.
__device__ inline void ArriveWithCluster() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed.aligned;" ::
          : "memory");
}
__device__ inline void WaitForCluster() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// Shows what this thread wrote to shared memory to TMA.
__device__ inline void FenceForTma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// True in one lane of a warp, always the same. All must call it.
__device__ inline bool Elected() { return cute::elect_one_sync() != 0; }

// The same place in the shared memory of the cluster's `rank`-th block.
__device__ inline uint32_t InBlock(uint32_t address, uint32_t rank) {
  return cute::set_block_rank(address, rank);
}

__device__ inline void CopyBulk(uint32_t destination, const void* source, int bytes, Barrier landed,
                                uint64_t l2_policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(landed.address), "l"(l2_policy)
      : "memory");
}

__device__ inline void PrefetchBulk(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

// Copies the box at [row, column] of a matrix. What lies outside it arrives as zeros.
__device__ inline void CopyBox(uint32_t destination, const CUtensorMap& map, int row, int column,
                               Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, "
      "%3}], [%4];" ::"r"(destination),
      "l"(&map), "r"(column), "r"(row), "r"(landed.address)
      : "memory");
}

// The same for a map of several boxes side by side, from the `box`-th of the row on.
__device__ inline void CopyBoxes(uint32_t destination, const CUtensorMap& map, int row, int box,
                                 Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, "
      "%2, %3}], [%4];" ::"r"(destination),
      "l"(&map), "r"(row), "r"(box), "r"(landed.address)
      : "memory");
}

// One box into the blocks of a pair whose bits are set, counted on each one's own barrier.
__device__ inline void CopyBoxToPair(uint32_t destination, const CUtensorMap& map, int row,
                                     int column, Barrier landed, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(destination),
      "l"(&map), "r"(column), "r"(row), "r"(landed.address), "h"(blocks)
      : "memory");
}

// Starts copying a box out. What lies outside the matrix is dropped.
__device__ inline void StoreBox(uint32_t source, const CUtensorMap& map, int row, int column) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];"
      " cp.async.bulk.commit_group;" ::"r"(source),
      "l"(&map), "r"(column), "r"(row)
      : "memory");
}

// Until this thread's stores have left shared memory.
__device__ inline void WaitForStores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ inline void StoreShared(uint32_t address, uint32_t word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

__device__ inline void StoreShared(uint32_t address, const Words<4>& w) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(w[0]), "r"(w[1]),
               "r"(w[2]), "r"(w[3])
               : "memory");
}

// The reverse of LoadMatrices.
__device__ inline void StoreMatrices(uint32_t row_address, const uint32_t* w) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
      : "memory");
}

// For an address that InBlock made.
__device__ inline Words<4> LoadInCluster(uint32_t address) {
  Words<4> w;
  asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "r"(address));
  return w;
}

// To global memory, without the branch that the compiler would put around it.
template <typename T>
__device__ void StoreIf(bool store, void* to, T value) {
  if constexpr (sizeof(T) == 1) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.b8 [%0], %1; }" ::"l"(to),
                 "r"(uint32_t{value}), "r"(static_cast<uint32_t>(store)));
  } else if constexpr (sizeof(T) == 2) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.b16 [%0], %1; }" ::"l"(to),
                 "h"(value), "r"(static_cast<uint32_t>(store)));
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.b32 [%0], %1; }" ::"l"(to),
                 "r"(BitCast<uint32_t>(value)), "r"(static_cast<uint32_t>(store)));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.f32 [%0], {%1, %2}; }" ::"l"(to),
        "f"(value.x), "f"(value.y), "r"(static_cast<uint32_t>(store)));
  }
}

// `never` is false, but the assembler cannot know that.
__device__ inline void PretendToUse(bool never, const Words<4>& w) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %4, 0; @p st.shared.v4.u32 [%4], {%0, %1, %2, %3}; }" ::"r"(
          w[0]),
      "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(never ? 16 : 0));
}

__device__ inline void PrefetchMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// All four warps of a warpgroup call these together.
template <int kCount>
__device__ inline void LowerRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ inline void RaiseRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Describes rows of kRowBytes, as CopyBox swizzled them, as the B operand of wgmma. `address` may
// point into the first row.
template <int kRowBytes>
__device__ inline uint64_t DescribeOperand(uint32_t address) {
  static_assert(kRowBytes == 64 || kRowBytes == 128);
  constexpr uint64_t kSwizzle = kRowBytes == 128 ? 1 : 2;
  constexpr uint64_t kEightRows = 8 * kRowBytes / 16;
  return kSwizzle << 62 | kEightRows << 32 | (address / 16 + (1U << 16));
}

// The same for a single row without a swizzle. The operand's other rows are the bytes after it.
__device__ inline uint64_t DescribeRow(uint32_t address) {
  constexpr uint32_t kInBlock = (1 << 18) - 1;  // Above that is the block's rank in its cluster.
  return (address & kInBlock) / 16 + (1U << 16);
}

// wgmma with 64 rows of weights from registers, by kTokens from shared memory. It only starts the
// product: the sums and the fragment are off limits until cute::warpgroup_wait.
template <DType kType, int kTokens, bool kTwoOfFour>
class Wgmma {
 public:
  using Sum = SumOf<kType>;
  using Register = std::conditional_t<kType == DType::kInt8, uint32_t, float>;

  // sum(i) is a reference to the i-th of this lane's kTokens / 2 sums. Unless `adds`, the product
  // takes their place.
  template <typename SumAt>
  __device__ static void Start(const Fragment& a, uint64_t b, uint32_t meta, bool adds,
                               const SumAt& sum) {
    using cute::SM90::GMMA::ScaleOut;
    Start(a, b, meta, adds ? ScaleOut::One : ScaleOut::Zero, sum,
          std::make_integer_sequence<int, kTokens / 2>());
  }

 private:
  using Element = std::conditional_t<
      SizeOf(kType) == 1, std::conditional_t<kType == DType::kInt8, int8_t, cute::float_e4m3_t>,
      std::conditional_t<kType == DType::kFloat16, cute::half_t, cute::bfloat16_t>>;
  using Shape =
      cute::Shape<cute::_64, cute::Int<kTokens>, cute::Int<(kTwoOfFour ? 64 : 32) / SizeOf(kType)>>;

  template <typename SumAt, int... kIndices>
  __device__ static void Start(const Fragment& a, uint64_t b, uint32_t meta,
                               cute::SM90::GMMA::ScaleOut scale, const SumAt& sum,
                               std::integer_sequence<int, kIndices...>) {
    if constexpr (kTwoOfFour) {
      using Op = decltype(cute::SM90::GMMA::rs_op_selector_sparse<Element, Element, Sum, Shape>());
      Op::fma(a[0], a[1], a[2], a[3], b, sum(kIndices)..., meta, scale);
    } else {
      using Op = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, Sum, Shape>());
      Op::fma(a[0], a[1], a[2], a[3], b, sum(kIndices)..., scale);
    }
  }
};

// The same for 64 tokens by 128 rows of weights, both e4m3 in shared memory.
template <int... kIndices>
__device__ void StartSharedWgmma(uint64_t tokens, uint64_t weights, bool adds, float (&sums)[64],
                                 std::integer_sequence<int, kIndices...>) {
  using cute::SM90::GMMA::ScaleOut;
  cute::SM90::GMMA::MMA_64x128x32_F32E4M3E4M3_SS_TN<>::fma(tokens, weights, sums[kIndices]...,
                                                           adds ? ScaleOut::One : ScaleOut::Zero);
}

}  // namespace quantd::cuda::ptx
