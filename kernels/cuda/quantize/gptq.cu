// GPTQ on the GPU, in the host's squares of 48 by 48. feedback.h explains the method.
//
// The factorization and the rounding both alternate a narrow step, which finishes one column of
// squares, with a wide one, which adds that column's products to every column that is still to
// come:
//
//              narrow: a square's lines one after another   wide: a block for each square
//   factor     FactorDiagonalKernel, FactorBelowKernel      ExplainKernel
//   round      RoundSquareKernel                            MoveKernel
//
// The host gathers the same products when a column's turn comes. Either way a sum starts at zero
// and takes its terms in one order, with one rounding each, so the bits are the host's. That rules
// out the tensor cores.
//
// No block waits for another, and the many are short, so the urgent stream soon finds room.

#include "kernels/cuda/quantize/gptq.h"
#include "kernels/cuda/quantize/row_passes.cuh"

namespace quantd::cuda {
namespace {

// A thread of a product sums kTileLines lines of kTileWidth neighbours.
constexpr int kTileWidth = 4;
constexpr int kTileLines = 6;
constexpr int kTilesAcross = kSquareSide / kTileWidth;
constexpr int kProductThreads = kTilesAcross * (kSquareSide / kTileLines);
static_assert(kSquareSide % kTileWidth == 0 && kSquareSide % kTileLines == 0);

// A narrow step is bound by latency. So a thread has one element of every kTeams-th line, and the
// teams load and update their lines side by side.
constexpr int kTeams = 8;
constexpr int kNarrowThreads = kTeams * kSquareSide;
static_assert(kSquareSide % kTeams == 0);

__device__ int Team() { return Thread() / kSquareSide; }
__device__ int Element() { return Thread() % kSquareSide; }

// A barrier must follow.
template <int kThreads>
__device__ void StageSquare(Square& to, const Square& from) {
  static_assert(kThreads % kSquareSide == 0);
  constexpr int kLinesAtOnce = kThreads / kSquareSide;
  const int across = Thread() % kSquareSide;
#pragma unroll
  for (int first = 0; first < kSquareSide; first += kLinesAtOnce) {
    const int line = first + Thread() / kSquareSide;
    to[line][across] = from[line][across];
  }
}

// cpu::AddProduct, by a block of kProductThreads that calls it once.
__device__ void AddProductInBlock(const Square& a, const Square& b, Square& sums) {
  __shared__ Square staged_a;
  __shared__ Square staged_b;
  StageSquare<kProductThreads>(staged_a, a);
  StageSquare<kProductThreads>(staged_b, b);
  const int first_r = Thread() % kTilesAcross * kTileWidth;
  const int first_j = Thread() / kTilesAcross * kTileLines;
  float tile[kTileLines * kTileWidth];
#pragma unroll
  for (int t = 0; t < kTileLines * kTileWidth; ++t) {
    tile[t] = sums[first_j + t / kTileWidth][first_r + t % kTileWidth];
  }
  __syncthreads();
#pragma unroll 4
  for (int i = 0; i < kSquareSide; ++i) {
#pragma unroll
    for (int t = 0; t < kTileLines * kTileWidth; ++t) {
      tile[t] = fmaf(staged_a[i][first_r + t % kTileWidth], staged_b[i][first_j + t / kTileWidth],
                     tile[t]);
    }
  }
#pragma unroll
  for (int t = 0; t < kTileLines * kTileWidth; ++t) {
    sums[first_j + t / kTileWidth][first_r + t % kTileWidth] = tile[t];
  }
}

// Until NormalizeKernel, the squares of L are transposed. One whose turn is yet to come holds what
// the finished columns explain of it.

// Fills the thread's part of `square` with what is left to explain of that in `row`.
__device__ void LoadUnexplained(const FeedbackView& feedback, const HessianStrip& strip,
                                int64_t row, Square& square) {
  const int i = Element();
  const int64_t lower = row * kSquareSide + i;
  const Square& explained = feedback.At(row, strip.column);
#pragma unroll
  for (int first = 0; first < kSquareSide; first += kTeams) {
    const int j = first + Team();
    const int64_t upper = strip.column * kSquareSide + j;
    square[j][i] = Unexplained(feedback.k, lower, upper, strip.unit, explained[j][i], [&] {
      return LoadFloat(strip.dtype, strip.rows, j * feedback.k + feedback.inputs[lower]);
    });
  }
}

// Takes line j, which is final, out of the thread's part of the later ones.
__device__ void EliminateInThread(Square& square, const Square& diagonal, int j) {
  const int i = Element();
  const float value = square[j][i];
#pragma unroll
  for (int first = 0; first < kSquareSide; first += kTeams) {
    if (const int later = first + Team(); later > j) square[later][i] -= value * diagonal[j][later];
  }
}

// After a failure the other kernels go on, with numbers that nothing is indexed by.
__global__ void __launch_bounds__(kNarrowThreads)
    FactorDiagonalKernel(const FeedbackView feedback, const HessianStrip strip) {
  __shared__ Square square;
  __shared__ float pivot;
  const int i = Element();
  LoadUnexplained(feedback, strip, strip.column, square);
  if (Team() == i % kTeams) square[i][i] += static_cast<float>(strip.damping);
#pragma unroll 1
  for (int j = 0; j < kSquareSide; ++j) {
    const bool has_line = Team() == j % kTeams;
    if (has_line && i == j) {
      pivot = square[j][j];
      if (!IsSoundPivot(pivot, strip.damping)) *feedback.failed = 1;
    }
    __syncthreads();
    if (has_line) {
      square[j][i] = i < j ? 0 : square[j][i] / sqrtf(pivot);
      feedback.At(strip.column, strip.column)[j][i] = square[j][i];
    }
    __syncthreads();  // Line j is final.
    EliminateInThread(square, square, j);
  }
  if (Team() != 0) return;
  const int64_t place = strip.column * kSquareSide + i;
  const float root = square[i][i];
  feedback.roots[place] = root;
  if (place < feedback.k) feedback.importance[feedback.inputs[place]] = root * root;
}

// A block for each square below the diagonal.
__global__ void __launch_bounds__(kNarrowThreads)
    FactorBelowKernel(const FeedbackView feedback, const HessianStrip strip) {
  __shared__ Square diagonal;
  __shared__ Square square;
  const int i = Element();
  const int64_t row = strip.column + 1 + blockIdx.x;
  StageSquare<kNarrowThreads>(diagonal, feedback.At(strip.column, strip.column));
  LoadUnexplained(feedback, strip, row, square);
  __syncthreads();
#pragma unroll 1
  for (int j = 0; j < kSquareSide; ++j) {
    if (Team() == j % kTeams) {
      square[j][i] /= diagonal[j][j];
      feedback.At(row, strip.column)[j][i] = square[j][i];
    }
    __syncthreads();  // Line j is final.
    EliminateInThread(square, diagonal, j);
  }
}

// The grid spans the rows and columns after `finished`.
__global__ void __launch_bounds__(kProductThreads)
    ExplainKernel(const FeedbackView feedback, int64_t finished) {
  const int64_t row = finished + 1 + blockIdx.y;
  const int64_t column = finished + 1 + blockIdx.x;
  if (column > row) return;
  AddProductInBlock(feedback.At(row, finished), feedback.At(column, finished),
                    feedback.At(row, column));
}

// The grid spans all rows and columns.
__global__ void __launch_bounds__(kSquareSide) NormalizeKernel(const FeedbackView feedback) {
  __shared__ Square transposed;
  const int64_t row = blockIdx.y;
  const int64_t column = blockIdx.x;
  if (column > row) return;
  Square& square = feedback.At(row, column);
  StageSquare<kSquareSide>(transposed, square);
  __syncthreads();
  const int j = Thread();
  const float root = feedback.roots[column * kSquareSide + j];
#pragma unroll 1
  for (int i = 0; i < kSquareSide; ++i) square[i][j] = transposed[j][i] / root;
}

// The parts of a job's scratch, by falling alignment.
struct GptqScratch {
  // [rows / kSquareSide][squares], each [place][row]. Until a place is rounded, how far it has been
  // moved; then its error. Padding stays zero.
  Square* moves;
  GroupScratch* groups;  // [row][group]
  uint16_t* codes;       // [row][input]
};

int64_t MoveSquares(int64_t n, int64_t k) {
  return CeilDiv(n, kSquareSide) * CeilDiv(k, kSquareSide);
}

GptqScratch PartsOf(const RoundingJob& job, void* scratch) {
  auto* moves = static_cast<Square*>(scratch);
  auto* groups = reinterpret_cast<GroupScratch*>(moves + MoveSquares(job.n, job.k));
  return {moves, groups, reinterpret_cast<uint16_t*>(groups + job.n * job.groups())};
}

// A block for each row.
__global__ void __launch_bounds__(kRowThreads, kResidentBlocks)
    GptqFitKernel(const __grid_constant__ RoundingJob job, const float* importance,
                  const GptqScratch scratch) {
  const int64_t row = blockIdx.x;
  const int groups = static_cast<int>(job.groups());
  GroupScratch* of_row = scratch.groups + row * groups;
  MeasureGroups(job, row, groups, of_row);
  __syncthreads();
  if (job.searches) {
    SearchGroups(job, row, groups, importance, of_row);
    __syncthreads();
  }
  FitGroups(job, row, groups, of_row);
}

// A block for each kSquareSide rows. Lines are places, and their elements rows.
__global__ void __launch_bounds__(kNarrowThreads)
    RoundSquareKernel(const __grid_constant__ RoundingJob job, const FeedbackView feedback,
                      int64_t square, const GptqScratch scratch) {
  __shared__ Square within;
  __shared__ Square moves;
  Square& stored = scratch.moves[blockIdx.x * feedback.squares() + square];
  StageSquare<kNarrowThreads>(within, feedback.At(square, square));
  StageSquare<kNarrowThreads>(moves, stored);
  __syncthreads();
  const int r = Element();
  const int64_t row = int64_t{blockIdx.x} * kSquareSide + r;
  const QuantizedView w = job.View();
  const int64_t start = square * kSquareSide;
  const int places = job.k - start < kSquareSide ? static_cast<int>(job.k - start) : kSquareSide;
#pragma unroll 1
  for (int first = (places - 1) / kTeams * kTeams; first >= 0; first -= kTeams) {
    const int own = first + Team();
    const bool has_weight = row < job.n && own < places;
    int64_t input = 0;
    float kept = 0;
    rules::GroupFit fit{};
    if (has_weight) {
      input = feedback.inputs[start + own];
      const int64_t group = GroupOf(w, input);
      kept = job.Kept(row, input);
      fit = {ParamsOf(w, row, group), scratch.groups[row * job.groups() + group].encoder};
    }
#pragma unroll 1
    for (int i = (first + kTeams < places ? first + kTeams : places) - 1; i >= first; --i) {
      if (has_weight && i == own) {
        const auto [code, error] = RoundMoved(job, w, row, input, kept, moves[i][r], fit);
        scratch.codes[row * job.k + input] = static_cast<uint16_t>(code);
        stored[i][r] = moves[i][r] = error;
      }
      __syncthreads();  // Line i holds errors.
      const float error = moves[i][r];
#pragma unroll
      for (int before = 0; before < kSquareSide; before += kTeams) {
        if (const int j = before + Team(); j < i) moves[j][r] += error * within[i][j];
      }
    }
  }
}

// The grid spans each kSquareSide rows, and the squares before `rounded`.
__global__ void __launch_bounds__(kProductThreads)
    MoveKernel(const FeedbackView feedback, int64_t rounded, const GptqScratch scratch) {
  Square* moves = scratch.moves + blockIdx.x * feedback.squares();
  AddProductInBlock(moves[rounded], feedback.At(rounded, blockIdx.y), moves[blockIdx.y]);
}

// A block for each row.
__global__ void __launch_bounds__(kRowThreads, kResidentBlocks)
    GptqStoreKernel(const __grid_constant__ RoundingJob job, const GptqScratch scratch) {
  const int64_t row = blockIdx.x;
  StoreRow(job, row, [&](int64_t column, int64_t /*group*/, float /*kept*/) -> uint32_t {
    return scratch.codes[row * job.k + column];
  });
}

}  // namespace

// A grid's y counts squares of inputs. Its limit of 65535 would take a Hessian of 18 TiB.

cudaError_t LaunchFactorColumn(const FeedbackView& feedback, const HessianStrip& strip,
                               cudaStream_t stream) {
  FactorDiagonalKernel<<<1, kNarrowThreads, 0, stream>>>(feedback, strip);
  if (const auto below = static_cast<unsigned>(feedback.squares() - 1 - strip.column); below > 0) {
    FactorBelowKernel<<<below, kNarrowThreads, 0, stream>>>(feedback, strip);
    ExplainKernel<<<dim3(below, below), kProductThreads, 0, stream>>>(feedback, strip.column);
  }
  return cudaGetLastError();
}

cudaError_t LaunchNormalize(const FeedbackView& feedback, cudaStream_t stream) {
  const auto squares = static_cast<unsigned>(feedback.squares());
  NormalizeKernel<<<dim3(squares, squares), kSquareSide, 0, stream>>>(feedback);
  return cudaGetLastError();
}

int64_t GptqBandBytes(int64_t n, int64_t k, int64_t groups) {
  return MoveSquares(n, k) * int64_t{sizeof(Square)} +
         n * (groups * int64_t{sizeof(GroupScratch)} + k * int64_t{sizeof(uint16_t)});
}

cudaError_t LaunchGptqFit(const RoundingJob& job, const FeedbackView& feedback, void* scratch,
                          cudaStream_t stream) {
  const GptqScratch parts = PartsOf(job, scratch);
  const cudaError_t error =
      cudaMemsetAsync(parts.moves, 0, MoveSquares(job.n, job.k) * sizeof(Square), stream);
  if (error != cudaSuccess) return error;
  GptqFitKernel<<<job.n, kRowThreads, 0, stream>>>(job, feedback.importance, parts);
  return cudaGetLastError();
}

cudaError_t LaunchGptqSquare(const RoundingJob& job, const FeedbackView& feedback, int64_t square,
                             void* scratch, cudaStream_t stream) {
  const GptqScratch parts = PartsOf(job, scratch);
  const auto across = static_cast<unsigned>(CeilDiv(job.n, kSquareSide));
  RoundSquareKernel<<<across, kNarrowThreads, 0, stream>>>(job, feedback, square, parts);
  if (square > 0) {
    MoveKernel<<<dim3(across, square), kProductThreads, 0, stream>>>(feedback, square, parts);
  }
  return cudaGetLastError();
}

cudaError_t LaunchGptqStore(const RoundingJob& job, void* scratch, cudaStream_t stream) {
  GptqStoreKernel<<<job.n, kRowThreads, 0, stream>>>(job, PartsOf(job, scratch));
  return cudaGetLastError();
}

}  // namespace quantd::cuda
