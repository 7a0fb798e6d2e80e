find_package(GTest CONFIG REQUIRED)

add_subdirectory(support)
add_subdirectory(formats)
add_subdirectory(quantize)
add_subdirectory(kernels)
add_subdirectory(server)
add_subdirectory(client)
add_subdirectory(fuzz)
