# Compiler settings that hold for every target.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")

# The prebuilt Abseil lacks the symbols that its headers ask for without NDEBUG.
add_compile_definitions(NDEBUG)
# Rounding rules are exact only if a multiply and an add are never fused behind their back.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wall;-Wextra;-Werror=switch;-Wno-missing-field-initializers>")

find_program(QUANTD_CCACHE ccache)
if(QUANTD_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${QUANTD_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${QUANTD_CCACHE})
endif()

# As gRPC's package asks later. Otherwise a second configure changes every command, and all rebuilds.
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)

if(QUANTD_SANITIZERS)
  add_compile_options(-fsanitize=${QUANTD_SANITIZERS} -fno-sanitize-recover=all
    -fno-omit-frame-pointer -O1 -g1 -include${CMAKE_CURRENT_LIST_DIR}/sanitizer_abi.h)
  add_link_options(-fsanitize=${QUANTD_SANITIZERS})
  # With these checks GCC does not take a function's address as a constant, which Abseil's tables need.
  add_compile_options(-fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute)
endif()

if(QUANTD_FUZZERS)
  # Clang 18 changed how it names templates such as Abseil's, and the libraries have GCC's names.
  add_compile_options(-fsanitize=fuzzer-no-link -fclang-abi-compat=17)
endif()

if(QUANTD_CUDA_ARCHS)
  include(${CMAKE_CURRENT_LIST_DIR}/cuda.cmake)
endif()
