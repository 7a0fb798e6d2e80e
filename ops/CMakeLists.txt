quantd_library(quantd_ops
  chain_call.cc
  dequantize_call.cc
  gemm_call.cc
  gptq.cc
  host_chain.cc
  quantize_call.cc
  quantize_run.cc
  quantize_survey.cc
  DEPS
  quantd_formats)
# The search for the largest magnitude reads every source, and must be vectorized.
set_source_files_properties(quantize_survey.cc PROPERTIES COMPILE_OPTIONS -O3)
