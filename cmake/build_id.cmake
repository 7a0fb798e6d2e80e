# Writes to `output` the definition of KernelBuildId: a hash of the files listed in `list`.

file(STRINGS "${list}" sources)
set(hashes "")
foreach(source IN LISTS sources)
  file(SHA256 "${source}" hash)
  string(APPEND hashes ${hash})
endforeach()
string(SHA256 id "${hashes}")
string(SUBSTRING ${id} 0 16 id)
file(WRITE "${output}"
  "namespace quantd::cuda {\nconst char* KernelBuildId() { return \"${id}\"; }\n}\n")
