# `cmake --install`: the component `client` is the C++ client and libquantd_kernels.so, for
# find_package(quantd), and `programs` is the daemon and quantctl.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(NOT QUANTD_CLIENT_ONLY)
  install(TARGETS quantd quantctl COMPONENT programs)
endif()

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME client)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/quantd)

set_target_properties(quantd_client PROPERTIES EXPORT_NAME client)
target_compile_features(quantd_client INTERFACE cxx_std_20)
# For Client::Attach. The package's config defines it, if it is installed.
target_link_libraries(quantd_client INTERFACE
  $<INSTALL_INTERFACE:$<TARGET_NAME_IF_EXISTS:quantd::kernels>>)
set(libraries quantd_client)
foreach(part formats kernels_header packets proto wire)
  set_target_properties(quantd_${part} PROPERTIES EXPORT_NAME internal_${part})
  list(APPEND libraries quantd_${part})
endforeach()
install(TARGETS ${libraries} EXPORT quantd INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT quantd NAMESPACE quantd:: FILE quantd-targets.cmake DESTINATION ${package_dir})

install(DIRECTORY ${PROJECT_SOURCE_DIR}/library/include/quantd TYPE INCLUDE)
if(NOT QUANTD_CLIENT_ONLY)
  # It finds Abseil and Highway where the build did.
  set_target_properties(quantd_kernels_library PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS quantd_kernels_library)
endif()

install(CODE "
  set(source_dir [[${PROJECT_SOURCE_DIR}]])
  set(staging_dir [[${PROJECT_BINARY_DIR}/installed_headers]])
  set(include_dir [[${CMAKE_INSTALL_INCLUDEDIR}]])
  include([[${CMAKE_CURRENT_LIST_DIR}/install_headers.cmake]])")
install(DIRECTORY ${PROJECT_SOURCE_DIR}/proto/quantd TYPE INCLUDE)

# For their versions, which are not passed up from proto/.
find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
cmake_path(ABSOLUTE_PATH package_dir BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE from)
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY ${from}
  OUTPUT_VARIABLE package_to_include)
configure_file(${CMAKE_CURRENT_LIST_DIR}/quantd-config.cmake.in quantd-config.cmake @ONLY)
write_basic_package_version_file(quantd-config-version.cmake COMPATIBILITY SameMinorVersion)
install(
  FILES ${PROJECT_BINARY_DIR}/quantd-config.cmake ${PROJECT_BINARY_DIR}/quantd-config-version.cmake
  DESTINATION ${package_dir})
