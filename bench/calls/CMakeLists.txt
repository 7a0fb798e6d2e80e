find_package(CLI11 CONFIG REQUIRED)

# The program carries its Python parts, so that it runs from any folder.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS stock_client.py upload_client.py)
file(READ stock_client.py stock)
file(READ upload_client.py upload)
file(CONFIGURE OUTPUT scripts.cc @ONLY CONTENT "namespace quantd::bench {
extern const char* const kStockClient = R\"py(@stock@)py\";
extern const char* const kUploadClient = R\"py(@upload@)py\";
}
")

add_executable(quantd_call_bench
  child.cc echo.cc main.cc measures.cc rig.cc usage.cc ${CMAKE_CURRENT_BINARY_DIR}/scripts.cc)
target_link_libraries(quantd_call_bench PRIVATE
  CLI11::CLI11 quantd_client quantd_devices quantd_load)
# These time nothing themselves, and compile much sooner this way.
set_source_files_properties(child.cc main.cc PROPERTIES COMPILE_OPTIONS -O0)
add_dependencies(quantd_call_bench quantd)
