# Defines GTest::gtest_main from the system's GoogleTest or a pinned download, if either can be had.

find_package(GTest CONFIG QUIET)
if(GTest_FOUND)
  return()
endif()

# Downloaded apart from FetchContent, whose failure would stop the library's build too.
set(archive "${PROJECT_BINARY_DIR}/googletest-1.15.2.tar.gz")
if(NOT EXISTS "${archive}")
  file(DOWNLOAD https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
    "${archive}.part" STATUS status INACTIVITY_TIMEOUT 15 TLS_VERIFY ON)
  list(GET status 0 error_code)
  if(NOT error_code EQUAL 0)
    return()
  endif()
  file(RENAME "${archive}.part" "${archive}")
endif()

include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest URL "${archive}"
  URL_HASH SHA256=7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926)
FetchContent_MakeAvailable(googletest)
set_property(DIRECTORY "${googletest_SOURCE_DIR}" PROPERTY EXCLUDE_FROM_ALL ON)
