// caller SOCKET WEIGHT_ID M N K maps a weight, and multiplies float16 rows from stdin to stdout.

#include <cuda_runtime_api.h>
#include <quantd/kernels.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char** argv) {
  if (argc != 6) return 2;
  const size_t m = strtoul(argv[3], NULL, 10);
  const size_t n = strtoul(argv[4], NULL, 10);
  const size_t k = strtoul(argv[5], NULL, 10);
  quantd_gemm_args args = {.x = {.dtype = QUANTD_FLOAT16, .rows = m, .columns = k},
                           .y = {.dtype = QUANTD_FLOAT16, .rows = m, .columns = n}};
  void* host = malloc(2 * m * (n + k));
  if (fread(host, 2, m * k, stdin) != m * k) return 2;
  cudaMalloc(&args.x.data, 2 * m * k);
  cudaMalloc(&args.y.data, 2 * m * n);
  cudaMemcpy(args.x.data, host, 2 * m * k, cudaMemcpyHostToDevice);

  quantd_weight* weight = NULL;
  if (quantd_weight_map(argv[1], NULL, argv[2], 0, 60, &weight) || quantd_gemm(weight, &args)) {
    fprintf(stderr, "%s\n", quantd_last_error());
    return 1;
  }
  quantd_weight_close(weight);
  cudaMemcpy(host, args.y.data, 2 * m * n, cudaMemcpyDeviceToHost);
  return fwrite(host, 2, m * n, stdout) != m * n;
}
