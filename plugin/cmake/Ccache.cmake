# Compiles through ccache where it is installed, unless the user has chosen a launcher.

find_program(CROSSLANE_CCACHE ccache)
if(CROSSLANE_CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  # Without these settings and flags, ccache skips every file that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER
    "${CMAKE_COMMAND}" -E env
    CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
    CCACHE_INODECACHE=1
    "${CROSSLANE_CCACHE}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER "${CROSSLANE_CCACHE}")
  add_compile_options(
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fpch-preprocess>"
    "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:SHELL:-Xclang -fno-pch-timestamp>")
endif()
