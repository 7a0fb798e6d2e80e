target_sources(quantd_kernel_basics PRIVATE
  feedback.cc gptq.cc plan.cc plan_dequantize.cc run.cc survey.cc)
# The search for the largest magnitude reads every source, and must be vectorized.
set_source_files_properties(survey.cc TARGET_DIRECTORY quantd_kernel_basics
  PROPERTIES COMPILE_OPTIONS -O3)

if(QUANTD_CUDA_ARCHS)
  target_sources(quantd_kernel_basics PRIVATE
    cuda.cc fast_dequantize.cu fast_round.cu launch.cu launch_gptq.cu)
endif()
