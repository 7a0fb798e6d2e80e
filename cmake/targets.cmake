# quantd_library(NAME SOURCES... [DEPS targets...]) makes a static library whose headers are
# included from the root of the repository.
function(quantd_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" DEPS)
  add_library(${name} STATIC ${arg_UNPARSED_ARGUMENTS})
  target_include_directories(${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_link_libraries(${name} PUBLIC ${arg_DEPS})
endfunction()

# Every generated header, which a linter needs before anything is compiled.
add_custom_target(quantd_generated)

# quantd_proto_library(NAME PROTOS...) makes a static library of messages, whose headers are
# included by their paths from the current folder.
function(quantd_proto_library name)
  add_library(${name} STATIC)
  protobuf_generate(TARGET ${name} PROTOS ${ARGN} IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR})
  target_include_directories(${name} SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
  target_link_libraries(${name} PUBLIC protobuf::libprotobuf)
  # Generated code spends its time in the libraries, and compiles much sooner this way.
  target_compile_options(${name} PRIVATE -O1 -w)
  # Each generated file has the same private names.
  set_target_properties(${name} PROPERTIES UNITY_BUILD OFF)
  add_dependencies(quantd_generated ${name})
endfunction()

# quantd_test(NAME SOURCES... [DEPS targets...]) makes a GoogleTest program and registers it.
function(quantd_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" DEPS)
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE ${arg_DEPS} quantd_test_support GTest::gmock_main)
  # Tests spend their time in the libraries, and compile in half the time this way.
  target_compile_options(${name} PRIVATE -O0)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT QUANTD_TEST_DATA=${PROJECT_SOURCE_DIR}/tests/data)
endfunction()
