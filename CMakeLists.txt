cmake_minimum_required(VERSION 3.18)
project(coterie LANGUAGES CXX)

option(COTERIE_WERROR "Treat compiler warnings as errors" OFF)
option(COTERIE_RDMA "Build the RDMA transport, if libibverbs' headers are there" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)
find_package(OpenSSL 1.1.1)
if(NOT OpenSSL_FOUND)
  message(FATAL_ERROR "Coterie encrypts what leaves a host, and needs OpenSSL 1.1.1 or later with "
    "its headers. Install them: apt install libssl-dev, dnf install openssl-devel, or "
    "conda install openssl. If they are in an unusual place, set OPENSSL_ROOT_DIR.")
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)

# -Wattributes objects to COTERIE_HOT.
set(warnings -Wall -Wextra -Wno-missing-field-initializers -Wno-attributes
  $<$<BOOL:${COTERIE_WERROR}>:-Werror>)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/*.cpp)
list(FILTER sources EXCLUDE REGEX "kernels/loops.cpp$|native/(torch|xla)/[^/]*$")
# Only the headers are needed: the library is loaded at run time.
unset(VERBS_HEADERS CACHE)
find_path(VERBS_HEADERS infiniband/verbs.h)
if(COTERIE_RDMA AND VERBS_HEADERS)
  list(FILTER sources EXCLUDE REGEX "transport/verbs/absent.cpp$")
else()
  message(STATUS "Building without the RDMA transport")
  list(FILTER sources EXCLUDE REGEX "transport/verbs/ibv/")
endif()
nanobind_add_module(_native NOMINSIZE NOSTRIP LTO NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_native PRIVATE native)
if(COTERIE_RDMA AND VERBS_HEADERS)
  target_include_directories(_native SYSTEM PRIVATE ${VERBS_HEADERS})
endif()
target_link_libraries(_native PRIVATE Python::NumPy OpenSSL::SSL Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(_native PRIVATE ${warnings})
# Parsing these is most of the work of compiling a file.
target_precompile_headers(_native PRIVATE <nanobind/nanobind.h>
  <algorithm> <atomic> <deque> <functional> <list> <map> <memory> <mutex> <optional> <set> <span>
  <string> <thread> <unordered_map> <vector>)

# The reduce loops are compiled once for each instruction set, and one is chosen at run time.
# Contraction is off because a fused multiply-add would change the bits of a result.
function(add_loops name)
  add_library(loops_${name} OBJECT native/kernels/loops.cpp)
  target_include_directories(loops_${name} PRIVATE native)
  target_compile_definitions(loops_${name} PRIVATE COTERIE_LOOPS=${name}_loops)
  target_compile_options(loops_${name}
    PRIVATE ${warnings} -O3 -ffp-contract=off -fno-trapping-math ${ARGN})
  target_link_libraries(_native PRIVATE loops_${name})
endfunction()

add_loops(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_loops(avx2 -mavx2 -mf16c)
  add_loops(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c -mprefer-vector-width=512)
endif()

install(TARGETS _native LIBRARY DESTINATION coterie)
# These are compiled at first use, against the user's own torch or JAX. See src/coterie/_adapters.
install(DIRECTORY native/torch native/xla DESTINATION coterie/_adapters/native)
foreach(layer communicator python)
  install(FILES native/${layer}/interface.h DESTINATION coterie/_adapters/native/${layer})
endforeach()
