cmake_minimum_required(VERSION 3.24...4.1)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(crosslane VERSION ${version} LANGUAGES NONE)
include(plugin/cmake/Compiler.cmake)

set(CROSSLANE_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO, ON or OFF")
set_property(CACHE CROSSLANE_CUDA PROPERTY STRINGS AUTO ON OFF)
set(CROSSLANE_SANITIZE "" CACHE STRING "Sanitizers to build with, as -fsanitize takes them")
option(CROSSLANE_TESTS "Define the targets for tests, examples and benchmarks" OFF)
option(CROSSLANE_GOOGLETEST "Among those, define the GoogleTest suite" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# Only the vector kernels gain from -O3, and users wait for this build.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

include(plugin/cmake/Torch.cmake)
crosslane_find_torch()
message(STATUS "crosslane: torch ${CROSSLANE_TORCH_VERSION} in ${CROSSLANE_TORCH_LIBRARY_DIR}")

include(plugin/cmake/Ccache.cmake)
include(plugin/cmake/Sanitize.cmake)
include(plugin/cmake/OpenMP.cmake)
include(plugin/cmake/Cuda.cmake)
include(plugin/cmake/Library.cmake)
include(plugin/cmake/Install.cmake)

if(CROSSLANE_TESTS)
  include(plugin/cmake/Tests.cmake)
endif()
