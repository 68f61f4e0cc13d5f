cmake_minimum_required(VERSION 3.18...3.31)
project(shardload LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

option(SHARDLOAD_SANITIZE "Build the engine with ASan and UBSan" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# NOMINSIZE: nanobind's default of -Os would leave the inner loops unvectorised.
# STABLE_ABI: one build serves Python 3.12 and all later ones. It has no effect on 3.11.
nanobind_add_module(_engine NOMINSIZE STABLE_ABI
  csrc/bindings.cpp csrc/coding.cpp csrc/descriptors.cpp csrc/value_stats.cpp csrc/formula.cpp
  csrc/job.cpp csrc/mapping.cpp csrc/movers.cpp csrc/packing.cpp csrc/pages.cpp csrc/products.cpp
  csrc/source.cpp csrc/table.cpp csrc/worker.cpp csrc/paths.cpp csrc/headers.cpp
  csrc/decoder.cpp csrc/matrix.cpp csrc/formula_bindings.cpp
  csrc/loops_portable.cpp csrc/loops_avx2.cpp csrc/loops_avx512.cpp)
target_link_libraries(_engine PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(_engine PRIVATE -Wall -Wextra -fno-trapping-math -ffp-contract=off)
set_source_files_properties(csrc/products.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
# The engine calls into these only on a CPU that has their instructions.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(csrc/loops_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(csrc/loops_avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mfma;-mf16c")
endif()

if(SHARDLOAD_SANITIZE)
  target_compile_options(_engine PRIVATE -fsanitize=address,undefined -fno-sanitize-recover=all -g)
  target_link_options(_engine PRIVATE -fsanitize=address,undefined)
endif()

install(TARGETS _engine LIBRARY DESTINATION shardload)
