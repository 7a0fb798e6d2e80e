find_package(CLI11 CONFIG REQUIRED)

# The program carries its Python half, so that it runs from any folder.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS stock_client.py)
file(READ stock_client.py script)
file(CONFIGURE OUTPUT stock_client.cc @ONLY CONTENT
  "namespace quantd::bench { extern const char* const kStockClient = R\"py(@script@)py\"; }\n")

add_executable(quantd_call_bench
  child.cc echo.cc main.cc measures.cc rig.cc ${CMAKE_CURRENT_BINARY_DIR}/stock_client.cc)
target_link_libraries(quantd_call_bench PRIVATE
  CLI11::CLI11 quantd_client quantd_devices quantd_load)
# These time nothing themselves, and compile much sooner this way.
set_source_files_properties(child.cc main.cc PROPERTIES COMPILE_OPTIONS -O0)
add_dependencies(quantd_call_bench quantd)
