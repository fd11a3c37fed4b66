# Enables C++, or says how to get a compiler that will do.

set(compiler_advice
  "Install g++ 11 or later (apt install g++, or dnf install gcc-c++), or name another in CXX.")

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "crosslane: it builds only on Linux. On Windows, use WSL.")
endif()

if(CMAKE_CXX_COMPILER)
  list(GET CMAKE_CXX_COMPILER 0 compiler_name)
  find_program(compiler_path "${compiler_name}" NO_CACHE)
else()
  include(CheckLanguage)
  check_language(CXX)
  set(compiler_path "${CMAKE_CXX_COMPILER}")
  # check_language keeps the program alone, and CXX may hold arguments too.
  unset(CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
endif()
if(NOT compiler_path)
  message(FATAL_ERROR "crosslane: there is no working C++ compiler. ${compiler_advice}")
endif()
enable_language(CXX)

if((CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11) OR
   (CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16))
  message(FATAL_ERROR "crosslane: ${CMAKE_CXX_COMPILER} is version ${CMAKE_CXX_COMPILER_VERSION}, "
    "which is too old for torch's C++20. ${compiler_advice}")
endif()
