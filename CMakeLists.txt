cmake_minimum_required(VERSION 3.28)

file(STRINGS VERSION quantd_version)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS VERSION)
project(quantd VERSION ${quantd_version} LANGUAGES CXX)

set(QUANTD_CUDA_ARCHS "" CACHE STRING
    "Compute capabilities to build kernels for, such as 80;90, or all. Empty builds without CUDA.")
set(QUANTD_SANITIZERS "" CACHE STRING "What to pass to -fsanitize, such as address,undefined")
option(QUANTD_FUZZERS "Build the libFuzzer programs, which takes Clang" OFF)
option(QUANTD_BUILD_TESTS "Build the C++ tests" ON)
option(QUANTD_CLIENT_ONLY "Build the C++ client and nothing else" OFF)

include(cmake/toolchain.cmake)
include(cmake/targets.cmake)

# The C header alone, for the C++ client, which leaves it to its users to link the library.
add_library(quantd_kernels_header INTERFACE)
target_include_directories(quantd_kernels_header INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/library/include>)

add_subdirectory(formats)
if(QUANTD_CLIENT_ONLY)
  add_subdirectory(proto)
  add_subdirectory(wire)
  add_subdirectory(client)
  include(cmake/install.cmake)
  return()
endif()

add_subdirectory(ops)
add_subdirectory(kernels)
add_subdirectory(devices)
# What follows does no arithmetic, and instrumented code is slow to optimize.
if(QUANTD_SANITIZERS AND NOT QUANTD_FUZZERS)
  add_compile_options(-O0)
endif()
add_subdirectory(proto)
add_subdirectory(wire)
add_subdirectory(library)
add_subdirectory(server)
add_subdirectory(client)
add_subdirectory(bench)
add_subdirectory(bench/calls)
include(cmake/install.cmake)
if(QUANTD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
