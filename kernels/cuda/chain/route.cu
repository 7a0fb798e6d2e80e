// The kernels before and after the GEMMs of a layer of experts.

#include <algorithm>

#include "kernels/cuda/chain/steps.h"
#include "kernels/cuda/common/half2.cuh"
#include "kernels/cuda/common/ptx.cuh"

namespace quantd::cuda {
namespace {

constexpr int kMostRouteThreads = 1024;
constexpr int kMostRouteBlocks = 32;
constexpr int kIdsAtOnce = 8;
constexpr int kCombineThreads = 128;
constexpr int kRoutesAtOnce = 8;
constexpr int kMostGridRows = 65535;

__device__ const std::byte* ElementOf(const Strided& matrix, int64_t row, int64_t column) {
  return matrix.data + row * matrix.row_pitch + column * matrix.column_pitch;
}

// Calls visit(route, expert) for this thread's share of a range of routes. Each is a trip to
// memory, so several are under way at once.
template <typename Visit>
__device__ void ForEachRoute(const Routes& routes, int begin, int end, const Visit& visit) {
#pragma unroll 1
  for (int first = begin + threadIdx.x; first < end; first += kIdsAtOnce * blockDim.x) {
    int64_t ids[kIdsAtOnce];
#pragma unroll
    for (int i = 0; i < kIdsAtOnce; ++i) {
      const int route = first + i * blockDim.x;
      if (route >= end) break;
      ids[i] = routes.IdOf(route);
    }
#pragma unroll
    for (int i = 0; i < kIdsAtOnce; ++i) {
      const int route = first + i * blockDim.x;
      if (route >= end) break;
      visit(route, routes.ExpertWith(ids[i]));
    }
  }
}

// The same for the first routes, in a quarter of the instructions, if their ids have no gaps.
// Returns how many it took.
template <typename Id, typename Visit>
__device__ int ForEachPackedRoute(const Routes& routes, const Visit& visit) {
  struct alignas(16) Run {
    Id ids[16 / sizeof(Id)];
  };
  constexpr int kIds = sizeof(Run) / sizeof(Id);
  const auto* runs = reinterpret_cast<const Run*>(routes.ids.data);
  if (routes.ids.column_pitch != sizeof(Id) || reinterpret_cast<uintptr_t>(runs) % 16 != 0)
    return 0;
  const int count = routes.count() / kIds;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kIdsAtOnce * blockDim.x) {
    Run own[kIdsAtOnce];
#pragma unroll
    for (int i = 0; i < kIdsAtOnce; ++i) own[i] = runs[min(first + i * blockDim.x, count - 1)];
#pragma unroll
    for (int i = 0; i < kIdsAtOnce * kIds; ++i) {
      const int index = first + i / kIds * blockDim.x;
      if (index >= count) break;
      visit(index * kIds + i % kIds, routes.ExpertWith(own[i / kIds].ids[i % kIds]));
    }
  }
  return count * kIds;
}

// Rows, and the tiles of each list.
struct Counts {
  int of[1 + kMostRoutedLayers] = {};
};

// The sums over the threads before this one. All threads of the block call it.
__device__ Counts SumsBefore(const Counts& own) {
  __shared__ int of_warp[1 + kMostRoutedLayers][kMostRouteThreads / 32];
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  Counts before;
#pragma unroll
  for (int i = 0; i <= kMostRoutedLayers; ++i) {
    int sum = own.of[i];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int lower = __shfl_up_sync(~0U, sum, distance);
      if (lane >= distance) sum += lower;
    }
    if (lane == 31) of_warp[i][warp] = sum;
    before.of[i] = sum - own.of[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i <= kMostRoutedLayers; ++i) {
    before.of[i] += __reduce_add_sync(~0U, lane < warp ? of_warp[i][lane] : 0);
  }
  return before;
}

__device__ int TileCount(const TileList& list, int rows) {
  if (list.tiles == nullptr || rows == 0) return 0;
  return rows * list.limbs <= list.tile_tokens ? 1 : CeilDiv(rows * list.limbs, list.tile_tokens);
}

// An expert's tiles are about equally wide. Returns their number.
__device__ int WriteTiles(const TileList& list, int first_tile, int expert, int first_row,
                          int rows) {
  const int count = TileCount(list, rows);
  const int end = (first_row + rows) * list.limbs;
  const int width =
      count > 1 ? RoundUp(CeilDiv(rows * list.limbs, count), list.width_step) : list.tile_tokens;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const int first = first_row * list.limbs + i * width;
    list.tiles[first_tile + i] = {expert, first, min(width, end - first)};
  }
  return count;
}

// Every block counts all routes, so that none waits for another, and then places `own_routes` of
// them. A thread takes `own_experts` consecutive experts.
__global__ void __launch_bounds__(kMostRouteThreads)
    RouteKernel(const __grid_constant__ RouteArgs args, int own_routes, int own_experts) {
  const Routes& routes = args.routes;
  // For each expert: first its routes in earlier blocks, then this block's next row for it.
  extern __shared__ int places[];
  int* later = places + routes.experts;  // Its other routes.
  ptx::LetNextKernelStart();
  const int begin = min(static_cast<int>(threadIdx.x) * own_experts, routes.experts);
  const int end = min(begin + own_experts, routes.experts);
  for (int expert = begin; expert < end; ++expert) places[expert] = later[expert] = 0;
  __syncthreads();
  ptx::WaitForPreviousKernel();
  const int first_route = blockIdx.x * own_routes;
  const auto count = [&](int route, int expert) {
    if (expert >= 0) atomicAdd(route < first_route ? &places[expert] : &later[expert], 1);
  };
  int counted = 0;
  if (gridDim.x > kIdsAtOnce / 2 && routes.gap == 0) {
    counted = routes.ids.dtype == DType::kInt64 ? ForEachPackedRoute<int64_t>(routes, count)
                                                : ForEachPackedRoute<int32_t>(routes, count);
  }
  ForEachRoute(routes, counted, routes.count(), count);
  __syncthreads();

  Counts own;
#pragma unroll 1
  for (int expert = begin; expert < end; ++expert) {
    const int rows = places[expert] + later[expert];
    own.of[0] += rows;
#pragma unroll
    for (int i = 0; i < kMostRoutedLayers; ++i) own.of[1 + i] += TileCount(args.lists[i], rows);
  }
  Counts next = SumsBefore(own);
#pragma unroll 1
  for (int expert = begin; expert < end; ++expert) {
    const int rows = places[expert] + later[expert];
#pragma unroll
    for (int i = 0; i < kMostRoutedLayers; ++i) {
      if (blockIdx.x > 0) break;
      next.of[1 + i] += WriteTiles(args.lists[i], next.of[1 + i], expert, next.of[0], rows);
    }
    places[expert] += next.of[0];
    next.of[0] += rows;
  }
  if (blockIdx.x == 0 && threadIdx.x == blockDim.x - 1) {
    *args.count = next.of[0];
#pragma unroll
    for (int i = 0; i < kMostRoutedLayers; ++i) {
      if (args.lists[i].tiles != nullptr) *args.lists[i].count = next.of[1 + i];
    }
  }
  __syncthreads();

  const int end_route = min(first_route + own_routes, routes.count());
  ForEachRoute(routes, first_route, end_route, [&](int route, int expert) {
    const int row = expert >= 0 ? atomicAdd(&places[expert], 1) : expert;
    args.rows[route] = row;
    if (expert < 0) return;
    args.row_experts[row] = expert;
    args.row_tokens[row] = routes.top.Quotient(route);
  });
}

__device__ int RowOf(const CombineArgs& args, int route) {
  if (args.rows != nullptr) return args.rows[route];
  const int expert = args.routes.ExpertWith(args.routes.IdOf(route));
  return expert >= 0 ? route : expert;
}

// A thread takes kCount neighbouring columns.
template <DType kType, int kCount>
__global__ void __launch_bounds__(kCombineThreads, 4)
    CombineKernel(const __grid_constant__ CombineArgs args) {
  struct alignas(kCount * SizeOf(kType)) Run {
    std::conditional_t<SizeOf(kType) == 2, uint16_t, uint32_t> bits[kCount];
  };
  ptx::LetNextKernelStart();
  const int runs = args.columns / kCount;
  const int run = blockIdx.x * kCombineThreads + threadIdx.x;
  const Strided& weights = args.expert_weights;
  const int top = args.routes.top.value();
#pragma unroll 1
  for (int token = blockIdx.y; token < args.routes.ids.rows; token += gridDim.y) {
    float sums[kCount] = {};
#pragma unroll 1
    for (int first = 0; first < top; first += kRoutesAtOnce) {
      int rows[kRoutesAtOnce];
      float factors[kRoutesAtOnce];
      Run parts[kRoutesAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kRoutesAtOnce; ++i) {
        const int route = min(first + i, top - 1);
        rows[i] = first + i == route ? RowOf(args, token * top + route) : kNoExpert;
        factors[i] = weights.data != nullptr
                         ? LoadFloat(weights.dtype, ElementOf(weights, token, route), 0)
                         : 1;
      }
      // The routes were there before the GEMM ahead started.
      ptx::WaitForPreviousKernel();
      if (run >= runs) return;
#pragma unroll
      for (int i = 0; i < kRoutesAtOnce; ++i) {
        if (rows[i] < 0) continue;
        parts[i] = static_cast<const Run*>(args.products)[int64_t{rows[i]} * runs + run];
      }
#pragma unroll
      for (int i = 0; i < kRoutesAtOnce; ++i) {
        const float factor = rows[i] >= 0 ? factors[i] : rows[i] == kBadExpert ? QuietNan() : 0;
#pragma unroll
        for (int j = 0; j < kCount; ++j) sums[j] += factor * LoadFloat(kType, parts[i].bits, j);
      }
    }
    Run y;
#pragma unroll
    for (int j = 0; j < kCount; ++j) StoreFloat(kType, y.bits, j, sums[j]);
    static_cast<Run*>(args.y)[int64_t{token} * runs + run] = y;
  }
}

template <DType kType>
cudaError_t Combine(const CombineArgs& args, const Launcher& launcher) {
  constexpr int kMost = 16 / SizeOf(kType);
  const int count = args.columns % kMost == 0 ? kMost : 1;
  const dim3 grid(CeilDiv(args.columns / count, kCombineThreads),
                  std::min<int64_t>(args.routes.ids.rows, kMostGridRows));
  return launcher.Launch(count == 1 ? CombineKernel<kType, 1> : CombineKernel<kType, kMost>, grid,
                         kCombineThreads, args);
}

}  // namespace

cudaError_t Route(const RouteArgs& args, const Launcher& launcher) {
  const int routes = args.routes.count();
  const int experts = args.routes.experts;
  const int threads = std::min(RoundUp(std::max(routes, experts), 32), kMostRouteThreads);
  const int blocks = std::min(CeilDiv(routes, threads), kMostRouteBlocks);
  Launcher with_places = launcher;
  with_places.shared_bytes = 2 * sizeof(int) * experts;
  return with_places.Launch(RouteKernel, blocks, threads, args, CeilDiv(routes, blocks),
                            CeilDiv(experts, threads));
}

cudaError_t Combine(const CombineArgs& args, const Launcher& launcher) {
  if (args.dtype == DType::kFloat16) return Combine<DType::kFloat16>(args, launcher);
  return args.dtype == DType::kBFloat16 ? Combine<DType::kBFloat16>(args, launcher)
                                        : Combine<DType::kFloat32>(args, launcher);
}

}  // namespace quantd::cuda
