# Installs the client's headers, and those that they include. Run by `cmake --install`.
#
# In the checkout they include one another from its root, as "formats/tensor.h". Installed, they say
# "quantd/formats/tensor.h", so that a user's include path gains the one name `quantd`.

cmake_policy(VERSION 3.28)

set(pending client/cpp/client.h client/cpp/strided.h formats/safetensors.h)
set(own_header "#include \"((client|formats)/[^\"]+)\"")

file(REMOVE_RECURSE "${staging_dir}")
file(WRITE "${staging_dir}/quantd/client.h" "// The C++ client of quantd.\n\n#pragma once\n\n")
foreach(header IN LISTS pending)
  file(APPEND "${staging_dir}/quantd/client.h" "#include \"quantd/${header}\"\n")
endforeach()

while(pending)
  list(POP_FRONT pending header)
  if(EXISTS "${staging_dir}/quantd/${header}")
    continue()
  endif()
  file(READ "${source_dir}/${header}" text)
  string(REGEX MATCHALL "${own_header}" included "${text}")
  list(TRANSFORM included REPLACE "${own_header}" "\\1")
  list(APPEND pending ${included})
  string(REGEX REPLACE "${own_header}" "#include \"quantd/\\1\"" text "${text}")
  file(WRITE "${staging_dir}/quantd/${header}" "${text}")
endwhile()

cmake_path(ABSOLUTE_PATH include_dir BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}/")
file(INSTALL "${staging_dir}/quantd" DESTINATION "${include_dir}")
