# Finds LibTorch, for crosslane's own build and for projects that use the installed package.
# Torch's own CMake config is avoided: for a CUDA torch it fails where no toolkit is installed.

# Sets `result` to the folder of the torch package that Python would import, if there is one.
function(_crosslane_ask_python result)
  set(${result} "" PARENT_SCOPE)
  set(python "${Python_EXECUTABLE}")
  if(NOT python)
    find_program(_crosslane_python NAMES python3 python NO_CACHE)
    set(python "${_crosslane_python}")
  endif()
  set(script "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
  # pip's build isolation hides the user's packages through PYTHONPATH, which -E ignores.
  foreach(flag IN ITEMS -B -E)
    execute_process(COMMAND "${python}" ${flag} -c "${script}"
      OUTPUT_VARIABLE folder RESULT_VARIABLE status OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    if(status EQUAL 0)
      set(${result} "${folder}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

# Sets `result` to the full version, as torch.__version__ gives it where torch has a Python side.
function(_crosslane_read_torch_version result root include_dir)
  set(source "${root}/version.py")
  set(pattern "^__version__ = ")
  if(NOT EXISTS "${source}")
    set(source "${include_dir}/torch/headeronly/version.h")
    set(pattern "\"[0-9]+\\.[0-9]+\\.")
  endif()
  if(NOT EXISTS "${source}")
    message(FATAL_ERROR "crosslane: the torch in ${root} is too old; 2.11 or later is needed")
  endif()
  file(STRINGS "${source}" line REGEX "${pattern}")
  string(REGEX MATCH "[0-9]+\\.[0-9]+[^'\"]*" version "${line}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${source}")
  set(${result} "${version}" PARENT_SCOPE)
endfunction()

# crosslane_find_torch([PREFER folder] [FALLBACK folder])
#
# Looks at Torch_DIR, PREFER, CMAKE_PREFIX_PATH, Python's torch and FALLBACK, in that order. Defines
#   crosslane::torch_cpu   the headers and the libraries that every torch has
#   crosslane::torch       the same with every backend, for programs that Python does not start
#   crosslane::c10_cuda    only for a CUDA torch
# and CROSSLANE_TORCH_ROOT, CROSSLANE_TORCH_LIBRARY_DIR and CROSSLANE_TORCH_VERSION.
function(crosslane_find_torch)
  cmake_parse_arguments(arg "" "PREFER;FALLBACK" "" ${ARGN})
  _crosslane_ask_python(from_python)
  set(candidates ${arg_PREFER} ${CMAKE_PREFIX_PATH} ${from_python} ${arg_FALLBACK})
  if(Torch_DIR)
    set(candidates "${Torch_DIR}")
  endif()

  set(root "")
  foreach(candidate IN LISTS candidates)
    string(REGEX REPLACE "/share/cmake(/Torch)?/?$" "" candidate "${candidate}")
    get_filename_component(candidate "${candidate}" ABSOLUTE)
    # conda keeps the headers and libraries in its prefix, four levels above site-packages/torch.
    get_filename_component(conda_prefix "${candidate}/../../../.." ABSOLUTE)
    set(prefixes "${candidate}")
    if(EXISTS "${candidate}/version.py")
      list(APPEND prefixes "${conda_prefix}")
    endif()
    unset(_torch_cpu)
    unset(_torch_include)
    find_library(_torch_cpu torch_cpu PATHS ${prefixes} PATH_SUFFIXES lib NO_DEFAULT_PATH NO_CACHE)
    find_path(_torch_include ATen/ATen.h
      PATHS ${prefixes} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE)
    if(_torch_cpu AND _torch_include)
      set(root "${candidate}")
      break()
    endif()
  endforeach()
  if(NOT root)
    message(FATAL_ERROR
      "crosslane: found no torch to build against. Install the torch that you will use, then build "
      "in the same environment:\n"
      "  pip install torch scikit-build-core cmake ninja\n"
      "  pip install --no-build-isolation <crosslane's folder, archive or git URL>\n"
      "With CMake alone, pass -DTorch_DIR=<libtorch>/share/cmake/Torch.")
  endif()

  string(REGEX REPLACE "/$" "" include_dir "${_torch_include}")
  # conda's package holds links into its prefix, and only from there are their dependencies found.
  file(REAL_PATH "${_torch_cpu}" real_torch_cpu)
  file(REAL_PATH "${conda_prefix}" conda_prefix)
  if(real_torch_cpu STREQUAL "${conda_prefix}/lib/libtorch_cpu.so")
    set(_torch_cpu "${real_torch_cpu}")
  endif()
  get_filename_component(library_dir "${_torch_cpu}" DIRECTORY)
  _crosslane_read_torch_version(version "${root}" "${include_dir}")
  if(version VERSION_LESS 2.11)
    message(FATAL_ERROR "crosslane: ${root} has torch ${version}; 2.11 or later is needed")
  endif()
  set(CROSSLANE_TORCH_ROOT "${root}" PARENT_SCOPE)
  set(CROSSLANE_TORCH_LIBRARY_DIR "${library_dir}" PARENT_SCOPE)
  set(CROSSLANE_TORCH_VERSION "${version}" PARENT_SCOPE)
  if(TARGET crosslane::torch)
    return()
  endif()

  add_library(crosslane::torch_cpu INTERFACE IMPORTED)
  target_include_directories(crosslane::torch_cpu SYSTEM INTERFACE
    "${include_dir}" "${include_dir}/torch/csrc/api/include")
  target_compile_features(crosslane::torch_cpu INTERFACE cxx_std_20)
  target_link_libraries(crosslane::torch_cpu INTERFACE "${_torch_cpu}" "${library_dir}/libc10.so")

  # Backends register themselves when loaded, so a program names no symbol of theirs. Loading all
  # of these first also spares libcrosslane.so from having to know where torch is.
  set(always_loaded "${library_dir}/libtorch.so" "${_torch_cpu}" "${library_dir}/libc10.so")
  if(EXISTS "${library_dir}/libc10_cuda.so")
    add_library(crosslane::c10_cuda INTERFACE IMPORTED)
    target_link_libraries(crosslane::c10_cuda INTERFACE "${library_dir}/libc10_cuda.so")
    list(APPEND always_loaded "${library_dir}/libc10_cuda.so")
  endif()
  # A process has one of each runtime, and the system's may be older than torch needs.
  file(GLOB runtimes "${library_dir}/libgomp*.so.1" "${library_dir}/libstdc++.so.6")
  list(APPEND always_loaded ${runtimes})
  list(JOIN always_loaded "," always_loaded)
  add_library(crosslane::torch INTERFACE IMPORTED)
  target_link_libraries(crosslane::torch INTERFACE crosslane::torch_cpu)
  target_link_options(crosslane::torch INTERFACE
    "LINKER:--push-state,--no-as-needed,${always_loaded},--pop-state")
endfunction()
