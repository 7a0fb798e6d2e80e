# Added to environment.yml to compile the CUDA code. Machine code from 12.9 runs on drivers from R525.
dependencies:
  - cuda-version=12.9
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-cudart-static
  - cuda-cuobjdump
  - cuda-nvdisasm
  - cutlass=4.3.5
