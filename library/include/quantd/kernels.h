// quantd's GEMM kernels inside your own process: libquantd_kernels.so, or quantd::kernels in CMake.
// docs/library.md has an example. This header is C99, and needs no CUDA.
//
// Any thread may call any function, also with one weight on several streams at once. A GPU is used
// through its primary context, as by the CUDA runtime, and the thread's current one is left alone.

#ifndef QUANTD_KERNELS_H_
#define QUANTD_KERNELS_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// A gRPC status code. These are the usual ones.
typedef int32_t quantd_status;
enum {
  QUANTD_OK = 0,
  QUANTD_INVALID_ARGUMENT = 3,
  QUANTD_NOT_FOUND = 5,
  QUANTD_PERMISSION_DENIED = 7,
  QUANTD_RESOURCE_EXHAUSTED = 8,
  QUANTD_FAILED_PRECONDITION = 9,
  QUANTD_UNAVAILABLE = 14
};

// Why this thread's last call failed. It is good until the thread's next call.
const char* quantd_last_error(void);

// 0 stands for an absent tensor.
typedef int32_t quantd_dtype;
enum {
  QUANTD_FLOAT32 = 1,
  QUANTD_FLOAT16,
  QUANTD_BFLOAT16,
  QUANTD_E4M3,
  QUANTD_INT8,
  QUANTD_UINT8,
  QUANTD_INT16,
  QUANTD_INT32,
  QUANTD_INT64
};

// A device is the number of a GPU, or this.
enum { QUANTD_CPU = -1 };

// 0 if there is none that the library can use.
int32_t quantd_gpu_count(void);

// Row-major, in host memory.
typedef struct quantd_tensor {
  const void* data;
  quantd_dtype dtype;
  int32_t rank;
  int64_t shape[3];
} quantd_tensor;

// One factor for a whole tensor. A value of 0 stands for none.
typedef struct quantd_scale {
  float value;
  int32_t divides;
} quantd_scale;

enum { QUANTD_DENSE = 0, QUANTD_TWO_OF_FOUR, QUANTD_BLOCK_SPARSE };

// A quantized [n, k] or [experts, n, k] matrix in the plain form, whose fields are those of
// quantd.v1.Quantized. Leave zero what it does not have.
typedef struct quantd_matrix {
  const char* scheme;  // Such as "w4a16".
  int64_t n, k;
  int32_t group_size;  // 0 is the scheme's default, -1 a whole row, and -2 the whole matrix.
  int32_t sparsity;
  int32_t block_size;
  quantd_tensor codes, scales, zeros, offsets, g_idx, channel_scales, kept_positions,
      block_row_starts, block_columns;
  quantd_scale tensor_scale, input_scale;
  quantd_tensor bias;  // [n] or [experts, n], for every call that brings none.
  int32_t experts;
  int32_t input_group_size;
  quantd_tensor expert_scales;
} quantd_matrix;

// An immutable matrix on one device.
typedef struct quantd_weight quantd_weight;

// Checks `matrix`, and copies it. The first weight that needs a GPU kernel also checks that kernel.
quantd_status quantd_weight_load(const quantd_matrix* matrix, int32_t device,
                                 quantd_weight** weight);

// Maps a weight of a daemon that runs with --share-weights, without a copy. `token` may be null,
// and a timeout of 0 is none. The weight stays good if it is deleted there, or the daemon ends.
quantd_status quantd_weight_map(const char* local_socket, const char* token, const char* weight_id,
                                int32_t device, double timeout_seconds, quantd_weight** weight);

// The rows of 2 or 3 weights of one device as one weight, such as q, k and v, without a copy. It
// takes one launch. QUANTD_FAILED_PRECONDITION if they are not alike enough.
quantd_status quantd_weight_stack(quantd_weight* const* weights, int32_t count,
                                  quantd_weight** stack);

// The kernel that it is arranged for, such as "sm90_w4a16".
const char* quantd_weight_kernel(const quantd_weight* weight);

// Returns when the calls that were enqueued on its device have ended.
quantd_status quantd_weight_wait(const quantd_weight* weight);

// Waits for those calls, and frees it. What a stack or a CUDA graph still uses is freed with that.
void quantd_weight_close(quantd_weight* weight);

// A matrix in the memory of the weight's device, with any alignment.
typedef struct quantd_rows {
  void* data;
  quantd_dtype dtype;
  int64_t rows, columns;
  int64_t row_pitch, column_pitch;  // In bytes, perhaps negative. 0 stands for no gaps.
} quantd_rows;

enum {
  QUANTD_SCALE_AS_THE_SCHEME_DOES = 0,
  QUANTD_SCALE_PER_TOKEN,
  QUANTD_SCALE_PER_TENSOR,
  QUANTD_SCALE_AS_COMPRESSED_TENSORS,
  QUANTD_SCALE_AS_TORCHAO
};

// y = out_scale * x * transpose(weight) + bias, as quantd.v1.GemmRequest defines it. Only x and y
// must be set. They may overlap.
typedef struct quantd_gemm_args {
  quantd_rows x;        // [M, K]
  quantd_rows y;        // [M, N], or [M, top_k]; of any of the three float types.
  quantd_rows bias;     // [1, N] or [experts, N], in place of the weight's.
  quantd_rows indices;  // With top_k: [M, top_k] of int64 or int32.
  int32_t top_k;
  int32_t input_scaling;
  int32_t has_input_scale;
  float input_scale;
  int32_t has_out_scale;
  float out_scale;
  // For a GPU. The workspace is device memory that no other stream uses meanwhile, with any
  // contents. If it is too small, the call takes memory in the order of the stream.
  void* workspace;
  size_t workspace_bytes;
  void* stream;  // A cudaStream_t.
  // For a weight with experts: [M, 1] of int32 or int64. The id -1 gives a row of zeros, and any
  // other that is no expert's a row of NaN.
  quantd_rows expert_ids;
  quantd_rows mask;  // Optional, with top_k: [1, ceil(N / 8)] or [M, ceil(N / 8)] of uint8.
} quantd_gemm_args;

// Checks `args`, but for its workspace and stream, and says how large a workspace it can use.
quantd_status quantd_gemm_workspace(const quantd_weight* weight, const quantd_gemm_args* args,
                                    size_t* bytes);

// On a GPU it only enqueues, and can be captured in a CUDA graph. On the CPU it returns with the
// result. Wrong arguments are refused before anything runs.
quantd_status quantd_gemm(const quantd_weight* weight, const quantd_gemm_args* args);

// The values of quantd.v1.Activation. 0 stands for QUANTD_GATED_SILU.
enum {
  QUANTD_RELU = 1,
  QUANTD_GELU,
  QUANTD_SILU,
  QUANTD_GATED_SILU,
  QUANTD_GATED_GELU,
  QUANTD_GATED_GELU_TANH,
  QUANTD_SQUARED_RELU,
  QUANTD_CLAMPED_SWIGLU
};

// A layer of experts, as quantd.v1.MoeRequest defines it. The id -1 adds nothing, and any other
// that is no expert's makes its token's row NaN. The rest is as in quantd_gemm_args.
typedef struct quantd_moe_args {
  quantd_rows x;               // [M, H]
  quantd_rows y;               // [M, N]
  quantd_rows expert_ids;      // [M, top] of int32 or int64.
  quantd_rows expert_weights;  // [M, top] of a float type.
  int32_t activation;
  int32_t input_scaling;
  void* workspace;
  size_t workspace_bytes;
  void* stream;
} quantd_moe_args;

// As the two functions above, for weights of one device. The host never reads the routes on a GPU,
// so a graph can be replayed with others.
quantd_status quantd_moe_workspace(const quantd_weight* up, const quantd_weight* down,
                                   const quantd_moe_args* args, size_t* bytes);
quantd_status quantd_moe(const quantd_weight* up, const quantd_weight* down,
                         const quantd_moe_args* args);

#ifdef __cplusplus
}
#endif

#endif  // QUANTD_KERNELS_H_
