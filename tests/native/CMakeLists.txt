# The core under a sanitizer, and the programs that drive it without Python. tools/sanitize uses it.
cmake_minimum_required(VERSION 3.20)
project(coterie_sanitized LANGUAGES CXX)

set(SANITIZER address CACHE STRING "address, which includes undefined, or thread")
set(CMAKE_CXX_STANDARD 20)
cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)

set(flags -fsanitize=${SANITIZER} -fno-omit-frame-pointer -gline-tables-only -O1)
if(SANITIZER STREQUAL address)
  list(APPEND flags -fsanitize=undefined -fno-sanitize=vptr,function -fno-sanitize-recover=all)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
endif()
add_compile_definitions(COTERIE_SANITIZED)
# With a timestamp in it, ccache would hand out a precompiled header that clang then refuses.
add_compile_options(${flags} -Wno-bitwise-instead-of-logical "SHELL:-Xclang -fno-pch-timestamp")
add_link_options(${flags})

find_package(OpenSSL REQUIRED)
add_subdirectory(${root} coterie)
get_directory_property(targets DIRECTORY ${root} BUILDSYSTEM_TARGETS)
list(FILTER targets INCLUDE REGEX ^loops_)
foreach(loops ${targets})
  target_compile_options(${loops} PRIVATE -O1)
endforeach()
# Optimising instrumented code, and parsing the same headers, would take most of the build's time.
target_compile_options(_native PRIVATE -O0)
target_precompile_headers(_native PRIVATE ${root}/native/communicator/world.hpp)

# The programs share the module's objects, so that nothing is compiled twice.
function(add_program name)
  add_executable(${name} ${ARGN} "$<FILTER:$<TARGET_OBJECTS:_native>,EXCLUDE,native/python/|pch>")
  target_include_directories(${name} PRIVATE ${root}/native)
  target_link_libraries(${name} PRIVATE ${targets} OpenSSL::SSL ${CMAKE_DL_LIBS})
endfunction()

if(SANITIZER STREQUAL address)
  # One build serves the tests and the fuzzer: without that, nobody reads the coverage counters.
  target_compile_options(_native PRIVATE -fsanitize=fuzzer-no-link)
  add_program(fuzz fuzz_links.cpp fuzz_engines.cpp)
  target_compile_options(fuzz PRIVATE -fsanitize=fuzzer -fno-access-control)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
else()
  add_program(threads threads.cpp)
  # Python's headers, which are precompiled into every file, turn mmap into mmap64.
  target_link_options(threads PRIVATE -Wl,--wrap=mmap64,--wrap=mremap,--wrap=munmap,--wrap=__tsan_atomic32_store)
endif()
