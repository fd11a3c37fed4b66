# Installs lib/, include/ and the CMake package. In a wheel, the prefix is the Python package.

include(CMakePackageConfigHelpers)

# From site-packages/crosslane/lib to pip's torch and to conda's; then a prefix shared with torch.
set_target_properties(crosslane PROPERTIES
  INSTALL_RPATH "$ORIGIN/../../torch/lib;$ORIGIN/../../../..;$ORIGIN")
install(TARGETS crosslane EXPORT crosslane-targets LIBRARY DESTINATION lib)
install(DIRECTORY ops/include/ DESTINATION include)

file(CONFIGURE OUTPUT crosslane-torch-version.txt CONTENT "${CROSSLANE_TORCH_VERSION}\n")
install(FILES "${PROJECT_BINARY_DIR}/crosslane-torch-version.txt" DESTINATION lib)

set(package_dir lib/cmake/crosslane)
configure_package_config_file(plugin/cmake/crosslane-config.cmake.in package/crosslane-config.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(package/crosslane-config-version.cmake
  COMPATIBILITY SameMinorVersion)
install(EXPORT crosslane-targets NAMESPACE crosslane:: DESTINATION ${package_dir})
install(FILES
  "${PROJECT_BINARY_DIR}/package/crosslane-config.cmake"
  "${PROJECT_BINARY_DIR}/package/crosslane-config-version.cmake"
  plugin/cmake/Torch.cmake
  DESTINATION ${package_dir})
