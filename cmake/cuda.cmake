# Turns QUANTD_CUDA_ARCHS into the machine code to build.

set(quantd_known_archs 80 86 89 90 100 120)
if(QUANTD_CUDA_ARCHS STREQUAL "all")
  set(quantd_archs ${quantd_known_archs})
else()
  string(REPLACE "," ";" quantd_archs "${QUANTD_CUDA_ARCHS}")
endif()

# Machine code runs on every later chip of its major version, so common code is built once for each.
set(CMAKE_CUDA_ARCHITECTURES "")
foreach(arch IN LISTS quantd_archs)
  if(NOT arch MATCHES "^(8|9|10|12)[0-9]$")
    message(FATAL_ERROR
      "QUANTD_CUDA_ARCHS holds \"${arch}\"; use all, or some of ${quantd_known_archs}")
  endif()
  list(APPEND CMAKE_CUDA_ARCHITECTURES ${CMAKE_MATCH_1}0-real)
endforeach()
list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)

enable_language(CUDA)
find_package(CUDAToolkit 12.9 REQUIRED)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr;-Xfatbin=-compress-all>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Werror=switch,-ffp-contract=off>")
