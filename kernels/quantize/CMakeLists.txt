target_sources(quantd_kernels PRIVATE plan.cc plan_dequantize.cc run.cc survey.cc)
# The search for the largest magnitude reads every source, and must be vectorized.
set_source_files_properties(survey.cc TARGET_DIRECTORY quantd_kernels
  PROPERTIES COMPILE_OPTIONS -O3)

if(QUANTD_CUDA_ARCHS)
  target_sources(quantd_kernels PRIVATE cuda.cc launch.cu)
endif()
