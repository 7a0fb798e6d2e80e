set(request_libraries quantd_handlers absl::log_globals utf8_range::utf8_validity)

quantd_test(property_test
  codecs.cc
  damage.cc
  property_test.cc
  requests.cc
  DEPS
  ${request_libraries})

if(NOT QUANTD_FUZZERS)
  return()
endif()

# quantd_fuzzer(NAME FUNCTION SOURCES... DEPS targets...) makes fuzz_NAME from NAME.cc.
function(quantd_fuzzer name function)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" DEPS)
  add_executable(fuzz_${name} entry.cc ${name}.cc ${arg_UNPARSED_ARGUMENTS})
  target_compile_definitions(fuzz_${name} PRIVATE QUANTD_FUZZ_TARGET=${function})
  target_link_libraries(fuzz_${name} PRIVATE ${arg_DEPS})
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endfunction()

quantd_fuzzer(codecs Codecs DEPS quantd_kernels)
quantd_fuzzer(requests Requests damage.cc DEPS ${request_libraries})
quantd_fuzzer(safetensors Safetensors DEPS quantd_formats)
