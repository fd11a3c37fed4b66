# Defines crosslane_openmp. at::parallel_for is a template around an OpenMP pragma: compiled without
# OpenMP it is silently serial, and linked to a second runtime it ignores torch.set_num_threads.

find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  message(FATAL_ERROR
    "crosslane: ${CMAKE_CXX_COMPILER} has no OpenMP. Use g++, or install libomp-dev for clang.")
endif()

add_library(crosslane_openmp INTERFACE)
file(GLOB torch_libgomp "${CROSSLANE_TORCH_LIBRARY_DIR}/libgomp*.so.1")
if(torch_libgomp AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(crosslane_openmp INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-fopenmp>")
  target_link_libraries(crosslane_openmp INTERFACE ${torch_libgomp})
else()
  target_link_libraries(crosslane_openmp INTERFACE OpenMP::OpenMP_CXX)
endif()
