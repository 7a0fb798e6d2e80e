// Named wrappers for the instructions that CUDA C++ does not expose. Shared memory is addressed by
// its 32-bit offset, which keeps address arithmetic in one register.

#pragma once

#include <cstdint>

namespace quantd::cuda::ptx {

template <int kCount>
struct Words {
  uint32_t word[kCount];
  __device__ uint32_t& operator[](int i) { return word[i]; }
  __device__ const uint32_t& operator[](int i) const { return word[i]; }
};

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// `value`, in a way that the compiler cannot see through. It would otherwise save a register by
// working an offset out anew in every pass of a loop, where issue slots are what is short.
__device__ inline uint32_t KeepInRegister(uint32_t value) { return __shfl_xor_sync(~0U, value, 0); }

template <int kCount>
__device__ inline Words<kCount> LoadShared(uint32_t address) {
  static_assert(kCount == 1 || kCount == 2 || kCount == 4);
  Words<kCount> w;
  if constexpr (kCount == 1) {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(w[0]) : "r"(address));
  } else if constexpr (kCount == 2) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "r"(address));
  } else {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(address));
  }
  return w;
}

// Leaves `w` as it is unless `load` holds. A branch here would split the loop that decodes.
__device__ inline void LoadSharedIf(bool load, uint32_t address, Words<4>& w) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.shared.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
               : "r"(address), "r"(static_cast<uint32_t>(load)));
}

__device__ inline void LoadSharedIf(bool load, uint32_t address, uint32_t& word) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.shared.u32 %0, [%1]; }"
               : "+r"(word)
               : "r"(address), "r"(static_cast<uint32_t>(load)));
}

// Loads matrices of 8 rows x 16 bytes; lanes 8i to 8i+7 give the addresses of the rows of matrix i.
template <int kCount>
__device__ inline Words<kCount> LoadMatrices(uint32_t row_address) {
  static_assert(kCount == 2 || kCount == 4);
  Words<kCount> w;
  if constexpr (kCount == 2) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(w[0]), "=r"(w[1])
                 : "r"(row_address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(row_address));
  }
  return w;
}

// Starts copying 16 bytes if `copy` holds. No cache policy: some GPUs reject one here.
__device__ inline void CopyAsyncIf(bool copy, uint32_t destination, const void* source) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
          destination),
      "l"(source), "r"(static_cast<uint32_t>(copy))
      : "memory");
}

// The same, but unless `inside` holds it writes zeros and leaves `source` alone.
__device__ inline void CopyAsyncIf(bool copy, uint32_t destination, const void* source,
                                   bool inside) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %3; }" ::
          "r"(destination),
      "l"(source), "r"(static_cast<uint32_t>(copy)), "r"(inside ? 16 : 0)
      : "memory");
}

__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `groups` (0, 1 or 2) of this thread's committed groups are pending. The
// instruction takes only a constant.
__device__ inline void WaitForCopies(int groups) {
  asm volatile(
      "{ .reg .pred one, none; setp.lt.s32 one, %0, 2; setp.lt.s32 none, %0, 1;"
      " cp.async.wait_group 2; @one cp.async.wait_group 1; @none cp.async.wait_group 0; }" ::"r"(
          groups)
      : "memory");
}

__device__ inline void PrefetchToL1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// A barrier for `threads` of the block's threads. __syncthreads has the number 0.
__device__ inline void SyncThreads(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// Counts at such a barrier, and goes on.
__device__ inline void PassBarrier(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// From sm90 a kernel may be launched to start before the one ahead of it has ended. It must wait
// before it touches that one's results. Otherwise both do nothing.
__device__ inline void LetNextKernelStart() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
__device__ inline void WaitForPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Counts an arrival and returns how many came before; the one that finds `last` resets the counter.
// Orders what the block did before its latest barrier, and does after the next, against the others.
__device__ inline uint32_t Arrive(uint32_t* counter, uint32_t last) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(last)
               : "memory");
  return before;
}

// Later loads of this thread see all that was in memory when it read this.
__device__ inline int32_t LoadAcquiring(const int32_t* address) {
  int32_t value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

// (word & mask) | bits in one instruction; the compiler makes two when both are constants.
__device__ inline uint32_t AndOr(uint32_t word, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

// (word & mask) ^ bits
__device__ inline uint32_t AndXor(uint32_t word, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

// Byte i of the result is that of the eight in `low` and `high` which nibble i of `picks` names;
// or, if the nibble's top bit is set, that byte's top bit eight times.
__device__ inline uint32_t Permute(uint32_t low, uint32_t high, uint32_t picks) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(picks));
  return result;
}

// The bits of `set` where `mask` has ones, and of `clear` elsewhere.
__device__ inline uint32_t Select(uint32_t mask, uint32_t set, uint32_t clear) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(result) : "r"(mask), "r"(set), "r"(clear));
  return result;
}

// Whether the GPU has the conversions below, which saturate.
#if __CUDA_ARCH__ >= 890
inline constexpr bool kHasFp8 = true;
#else
inline constexpr bool kHasFp8 = false;
#endif

// Two pairs of float16 to four e4m3.
__device__ inline uint32_t ToE4m3Quad(uint32_t low, uint32_t high) {
  uint32_t quad;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1;"
      " cvt.rn.satfinite.e4m3x2.f16x2 high, %2; mov.b32 %0, {low, high}; }"
      : "=r"(quad)
      : "r"(low), "r"(high));
  return quad;
}

// A pair of float16 to e4m3 and back.
__device__ inline uint32_t ThroughE4m3(uint32_t pair) {
  asm("{ .reg .b16 codes; cvt.rn.satfinite.e4m3x2.f16x2 codes, %0; cvt.rn.f16x2.e4m3x2 %0, codes; }"
      : "+r"(pair));
  return pair;
}

__device__ inline uint32_t ToE4m3Quad(float a, float b, float c, float d) {
  uint32_t quad;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(quad)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return quad;
}

}  // namespace quantd::cuda::ptx
