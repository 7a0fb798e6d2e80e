// Y = X * W^T on Hopper's wgmma, for the same slabs and decoders as the warp mainloop.
//
//   producer    HBM --bulk copies--> ring of stages, each with a "full" and an "empty" barrier
//   consumers   slab --Decoder--> A fragments --wgmma--> sums --reduce.cuh--> Y
//
// A consumer is a warpgroup, and takes one slab a step: each of its warps decodes one strip, and
// the tensor cores read X straight from the stage. It decodes, starts its products and waits for
// them; the other consumers keep the tensor cores busy meanwhile. Nothing in the loop waits for
// the whole block.
//
// With few tokens a product is too short to hide a consumer's decoding and waiting, and the warp
// mainloop is faster. So this one starts above 32.
//
// Weights may load before the previous kernel has ended. X, and so every store, comes after it.

#pragma once

#include <vector>

#include "kernels/cuda/reduce.cuh"
#include "kernels/sm90/hopper.cuh"

namespace quantd::cuda {

inline constexpr int kGroupThreads = 32 * kGroupWarps;

// A place in the ring. A stage holds the boxes of X, and then the slabs as [panel][k_slab].
class Stage {
 public:
  __device__ Stage(const TileArgs& args, uint32_t shared) : args_(args), shared_(shared) {}

  __device__ uint32_t address() const { return shared_ + index_ * args_.stage_bytes; }
  __device__ ptx::Barrier full() const { return {shared_ + args_.barriers_offset + 16 * index_}; }
  __device__ ptx::Barrier empty() const { return {full().address + 8}; }
  // Flips with each lap.
  __device__ uint32_t parity() const { return parity_; }

  __device__ void Advance() {
    if (++index_ < args_.stages) return;
    index_ = 0;
    parity_ ^= 1;
  }

 private:
  const TileArgs& args_;
  uint32_t shared_;
  int index_ = 0;
  uint32_t parity_ = 0;
};

// One thread walks the block's steps and starts their copies.
template <typename F, int kTokens>
class Producer {
 public:
  __device__ Producer(const TileArgs& args, uint32_t shared)
      : args_(args), stage_(args, shared), segment_(args) {}

  __device__ void LoadWeights() const {
    const Tile<F, kTokens> tile(args_, segment_.tile);
    const int panels = min(args_.panels - tile.first_panel, 1 << args_.panel_shift);
    const int bytes = slabs() * args_.slab_bytes;
    stage_.empty().Wait(stage_.parity() ^ 1);  // Passes at once in the first lap.
    stage_.full().ArriveExpecting(panels * bytes + slabs() * kTokens * kTokenBytes);
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel) {
      const int64_t slab = int64_t{tile.first_panel + panel} * args_.panel_slabs + first_slab();
      ptx::CopyBulk(
          stage_.address() + args_.slabs_offset + panel * args_.step_slabs * args_.slab_bytes,
          args_.slabs + slab * args_.slab_bytes, bytes, stage_.full());
    }
  }

  __device__ void LoadTokens(const CUtensorMap& x) const {
    const Tile<F, kTokens> tile(args_, segment_.tile);
#pragma unroll 1
    for (int byte = 0; byte < slabs() * kTokenBytes; byte += BoxBytes(F::Layout())) {
      ptx::CopyBox(stage_.address() + byte * kTokens, x, tile.first_token,
                   first_slab() * kTokenBytes + byte, stage_.full());
    }
  }

  // False after the block's last step.
  __device__ bool Advance() {
    stage_.Advance();
    ++segment_.first_step;
    return --segment_.steps > 0 || segment_.Next(args_);
  }

 private:
  static constexpr int kTokenBytes = TokenBytes(F::Layout());

  __device__ int first_slab() const { return segment_.first_step * args_.step_slabs; }
  __device__ int slabs() const { return min(args_.panel_slabs - first_slab(), args_.step_slabs); }

  const TileArgs& args_;
  Stage stage_;
  Segment<F, kTokens> segment_;  // What is left of it.
};

template <typename F, int kTokens>
__device__ void Produce(const TileArgs& args, const CUtensorMap& x, uint32_t shared) {
  {
    Producer<F, kTokens> ahead(args, shared);
#pragma unroll 1
    for (int step = 0; step < args.early_steps; ++step) {
      ahead.LoadWeights();
      if (!ahead.Advance()) break;
    }
  }
  ptx::WaitForPreviousKernel();
  Producer<F, kTokens> producer(args, shared);
  int early_steps = args.early_steps;
#pragma unroll 1
  do {
    if (early_steps-- <= 0) producer.LoadWeights();
    producer.LoadTokens(x);
  } while (producer.Advance());
}

// Multiplies this warp's strip of its warpgroup's slab.
template <typename F, int kTokens>
class GroupMultiplier {
 public:
  using Sums = WorkerSums<F, kTokens, kGroupWarps>;

  __device__ GroupMultiplier(const TileArgs& args, const Role<kGroupWarps>& role) : args_(args) {
    constexpr SlabLayout kLayout = F::Layout();
    const uint32_t slab =
        args.slabs_offset + (role.panel * args.step_slabs + role.k_slab) * args.slab_bytes;
    const int row = role.lane / 4 * kLayout.lane_rows() + 2 * role.strip;
    codes_offset_ = ptx::Pinned(slab + role.strip * kUnitBytes + 16 * role.lane);
    params_offset_ = ptx::Pinned(slab + row * D::kParamBytes);
    // The word that mma.sp would take from this lane, or from the other lane pair for odd strips.
    const int quads = kLayout.fragment_codes() / 4;
    const int bit = kLayout.operand_bytes == 2
                        ? kLayout.MetaBit(row, role.lane % 2 * quads)
                        : kLayout.MetaBit(row + role.lane % 2, role.lane % 4 / 2 * quads);
    meta_offset_ = ptx::Pinned(slab + bit / 8);
    tokens_offset_ = role.k_slab * kTokens * TokenBytes(kLayout);
  }

  __device__ void MultiplyStep(uint32_t stage, Sums& sums) {
    constexpr int kBox = BoxBytes(F::Layout());
    const auto sum = [&sums](int i) -> auto& { return sums.cells[i / 4].strips[0].value[i % 4]; };
    const uint64_t tokens = ptx::DescribeOperand<kBox>(stage + tokens_offset_);
#pragma unroll
    for (int first = 0; first < F::kFragments; first += kBatch) {
      Fragment a[kBatch];
      uint32_t meta[kBatch] = {};
      if (first > 0 && !kOverlapsBatches) cute::warpgroup_wait<0>();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        a[i] = Decode(stage, first + i);
        if (F::kTwoOfFour)
          meta[i] =
              ptx::LoadShared<1>(stage + meta_offset_ + (first + i) * F::kFragmentMetaBytes)[0];
        // Or the compiler may sink the decoding between the products, which then run one by one.
#pragma unroll
        for (uint32_t& word : a[i].word) cute::warpgroup_fence_operand(word);
      }
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int byte = (first + i) * F::kFragmentTokenBytes;
        ptx::GroupMma<D::kOperand, kTokens, F::kTwoOfFour>::Start(
            a[i], tokens + (byte / kBox * kBox * kTokens + byte % kBox) / 16, meta[i], sum);
      }
      cute::warpgroup_commit_batch();
    }
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      cute::warpgroup_fence_operand(
          reinterpret_cast<std::conditional_t<D::kOperand == DType::kInt8, uint32_t, float>&>(
              sum(i)));
    }
  }

 private:
  using D = typename F::Decoder;
  // The fragments that are decoded before their products start. The next batch is decoded under
  // them, unless registers are short.
  static constexpr int kBatch = std::min(F::kFragments, 4);
  static constexpr bool kOverlapsBatches = kTokens != 128;

  __device__ Fragment Decode(uint32_t stage, int fragment) {
    const int in_unit = fragment % F::kUnitFragments;
    if (in_unit == 0) {
      codes_ = ptx::LoadShared<4>(stage + codes_offset_ +
                                  fragment / F::kUnitFragments * kMaxStrips * kUnitBytes);
    }
    if (F::StartsGroup(fragment)) {
      decoder_.LoadStripParams(stage + params_offset_ + F::ParamOffset(args_, fragment),
                               args_.has_second_plane);
    }
    return decoder_.Decode(&codes_[in_unit * 4 / F::kUnitFragments], 0);
  }

  const TileArgs& args_;
  D decoder_;
  ptx::Words<4> codes_;
  // Where in a stage this lane reads.
  uint32_t codes_offset_;
  uint32_t params_offset_;
  uint32_t meta_offset_;
  uint32_t tokens_offset_;
};

template <typename F, int kTokens>
__device__ void Consume(const TileArgs& args, uint4* shared) {
  const Role<kGroupWarps> role(args);
  Segment<F, kTokens> segment(args);
  Stage stage(args, ptx::SharedAddress(shared));
  GroupMultiplier<F, kTokens> multiplier(args, role);
  Reducer<F, kTokens, kGroupWarps> reducer(args, role);
  void* scratch = shared + args.stages * args.stage_bytes / sizeof(uint4);
  do {
    const Tile<F, kTokens> tile(args, segment.tile);
    tile.PrefetchFactors(args);
    typename GroupMultiplier<F, kTokens>::Sums sums{};
    const int idle_steps = segment.steps - segment.StepsWithSlab(args, role, tile);
#pragma unroll 1
    for (int steps = segment.steps; steps > 0; --steps) {
      stage.full().Wait(stage.parity());
      if (steps > idle_steps) multiplier.MultiplyStep(stage.address(), sums);
      __syncwarp();
      if (role.lane == 0) stage.empty().Arrive();
      stage.Advance();
    }
    reducer.FinishTile(segment, tile, sums, scratch);
  } while (segment.Next(args));
}

// The producer is the last warpgroup. It needs few registers, and hands the rest to the consumers.
template <typename F, int kTokens>
__global__ void __launch_bounds__((ConsumersFor(kTokens) + 1) * kGroupThreads, 1)
    GroupGemm(const __grid_constant__ TileArgs args, const __grid_constant__ CUtensorMap x) {
  constexpr int kConsumers = ConsumersFor(kTokens);
  constexpr int kProducerThread = kConsumers * kGroupThreads;
  extern __shared__ __align__(1024) uint4 shared[];
  if (threadIdx.x == kProducerThread) {
    ptx::PrefetchMap(x);
    for (Stage stage(args, ptx::SharedAddress(shared)); stage.parity() == 0; stage.Advance()) {
      stage.full().Init(1);
      stage.empty().Init(kConsumers * kGroupWarps);
    }
    ptx::PublishBarriers();
  }
  __syncthreads();

  if (threadIdx.x >= kProducerThread) {
    ptx::LowerRegisters<kConsumers == 2 ? 40 : 32>();
    if (threadIdx.x == kProducerThread) Produce<F, kTokens>(args, x, ptx::SharedAddress(shared));
  } else {
    ptx::RaiseRegisters<kConsumers == 2 ? 232 : 112>();
    Consume<F, kTokens>(args, shared);
  }
}

// Compiles a format for the sizes of tile that plan.cc may choose.
template <typename F>
void CompileGroups(std::vector<TileKernel>& kernels) {
  [&]<int... kTokens>(std::integer_sequence<int, kTokens...>) {
    (kernels.push_back(F::Describe(Mainloop::kWarpgroup, kTokens, GroupGemm<F, kTokens>)), ...);
  }(std::integer_sequence<int, 32, 64, 128, 256>());
}

}  // namespace quantd::cuda
