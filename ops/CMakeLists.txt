quantd_library(quantd_ops
  chain_call.cc
  dequantize_call.cc
  gemm_call.cc
  gptq.cc
  host_chain.cc
  host_routes.cc
  list_call.cc
  mask.cc
  quantize_call.cc
  quantize_experts.cc
  quantize_run.cc
  quantize_survey.cc
  ranking.cc
  routes.cc
  DEPS
  quantd_formats)
# The search for the largest magnitude reads every source, and must be vectorized. So must the
# shifting of masks.
set_source_files_properties(mask.cc quantize_survey.cc PROPERTIES COMPILE_OPTIONS -O3)
