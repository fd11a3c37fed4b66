# Builds everything with the sanitizers that CROSSLANE_SANITIZE lists.

if(CROSSLANE_SANITIZE)
  # Line tables alone: full debug information for torch's templates doubles the time to build.
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -fno-omit-frame-pointer")
  add_compile_options(-fsanitize=${CROSSLANE_SANITIZE} -fno-sanitize-recover=all)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${CROSSLANE_SANITIZE})
endif()
if(CROSSLANE_SANITIZE MATCHES "thread")
  # torch's headers have a fence that TSan cannot model. It guards Python objects, and none is here.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
endif()
