# A CMake toolchain that cross-compiles with `zig cc`. The environment variable GPIQA_ZIG is the
# path of zig, and GPIQA_ZIG_TARGET is its target triple.

# zig takes the same options for every target, whereas CMake's Darwin and Windows modules need
# their platform's own tools.
set(CMAKE_SYSTEM_NAME Linux)
file(TO_CMAKE_PATH "$ENV{GPIQA_ZIG}" zig)
set(CMAKE_C_COMPILER "${zig}" cc -target $ENV{GPIQA_ZIG_TARGET})
set(CMAKE_C_FLAGS_INIT -g0)
set(CMAKE_AR "${zig}" CACHE FILEPATH "")
set(CMAKE_C_CREATE_STATIC_LIBRARY "<CMAKE_AR> ar rcs <TARGET> <OBJECTS>")

# The compiler checks must not link, because zig would build a C runtime for each.
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_C_COMPILER_ID_FLAGS_ALWAYS -c)

set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)  # CMake can rewrite an RPATH only in an ELF file
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
set(CMAKE_MODULE_LINKER_FLAGS_INIT "-O2 -s")
if(NOT "$ENV{GPIQA_ZIG_TARGET}" MATCHES windows)
  # zig's compiler-rt would replace the system's tuned memcpy. Windows needs its stack probe.
  string(APPEND CMAKE_MODULE_LINKER_FLAGS_INIT " -rtlib=none -Wl,-z,defs")
endif()
