# A project of its own, since libFuzzer needs clang and the library may be built by g++.
cmake_minimum_required(VERSION 3.24...4.1)
project(crosslane_fuzz LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang" OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "crosslane: the fuzzer needs clang 16 or later (apt install clang-19 "
    "libclang-rt-19-dev), and ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}")
endif()

set(root "${PROJECT_SOURCE_DIR}/../..")
include("${root}/plugin/cmake/Torch.cmake")
crosslane_find_torch()

set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(sources autocast constants parser printer program scanner)
list(TRANSFORM sources REPLACE ".+" "${root}/ops/graph/\\0.cpp")
add_executable(fuzz_parser fuzz_parser.cpp ${sources})
set_target_properties(fuzz_parser PROPERTIES UNITY_BUILD ON)
target_include_directories(fuzz_parser PRIVATE "${root}/ops" "${root}/ops/include")
target_compile_definitions(fuzz_parser PRIVATE _GLIBCXX_ASSERTIONS)
target_compile_options(fuzz_parser PRIVATE
  -O1 -gline-tables-only -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_link_options(fuzz_parser PRIVATE -fsanitize=fuzzer,address,undefined)
target_link_libraries(fuzz_parser PRIVATE crosslane::torch_cpu)
