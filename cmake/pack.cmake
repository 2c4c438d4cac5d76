# Gathers the compiled files and their manifest, then moves the folder into place, so that no pack is ever half made.
cmake_minimum_required(VERSION 3.20)
set(files "@files@")
set(architectures "@architectures@")
set(sources "@sources@;@headers@")

# engine/ops/cuda/pack.py computes the same hash.
list(FILTER sources EXCLUDE REGEX "^$")
list(SORT sources)
foreach(source IN LISTS sources)
  get_filename_component(name "${source}" NAME)
  file(SHA256 "${source}" digest)
  string(APPEND listing "${name} ${digest}\n")
endforeach()
string(SHA256 source_hash "${listing}")

file(REMOVE_RECURSE pack.partial)
foreach(name IN LISTS files)
  get_filename_component(folder "${name}" DIRECTORY)
  file(COPY "${name}" DESTINATION "pack.partial/${folder}")
  file(SHA256 "${name}" digest)
  list(APPEND entries "    \"${name}\": \"${digest}\"")
endforeach()
list(JOIN entries ",\n" entries)
list(JOIN architectures "\", \"" architectures)

file(WRITE pack.partial/manifest.json "{
  \"format\": 1,
  \"source_hash\": \"${source_hash}\",
  \"cuda\": \"@cuda_version@\",
  \"compiler\": \"@compiler@\",
  \"architectures\": [\"${architectures}\"],
  \"ptx\": \"@ptx_architecture@\",
  \"files\": {
${entries}
  }
}
")
file(REMOVE_RECURSE pack)
file(RENAME pack.partial pack)
