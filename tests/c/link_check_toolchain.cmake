# The bundles' toolchain, made quick for a library that is linked but never run.
include(${CMAKE_CURRENT_LIST_DIR}/../../gpiqa_ort/bundles/zig_toolchain.cmake)
string(APPEND CMAKE_C_FLAGS_INIT " -Dalways_inline=noinline")  # compiles several times faster

# For Windows, link to ucrtbase.dll without MinGW's static runtime, which zig takes minutes to
# compile. An undefined symbol is still an error.
get_property(is_in_try_compile GLOBAL PROPERTY IN_TRY_COMPILE)
if("$ENV{GPIQA_ZIG_TARGET}" MATCHES windows AND NOT is_in_try_compile AND NOT TARGET m)
  cmake_path(REPLACE_FILENAME zig lib/libc/mingw OUTPUT_VARIABLE mingw)
  set(ucrt ${CMAKE_BINARY_DIR}/ucrtbase)
  execute_process(COMMAND_ERROR_IS_FATAL ANY OUTPUT_FILE ${ucrt}.def COMMAND
    ${CMAKE_C_COMPILER} -E -P -w -xc -I${mingw}/def-include ${mingw}/lib-common/ucrtbase.def.in)
  execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
    ${zig} dlltool -m i386:x86-64 -d ${ucrt}.def -l ${ucrt}.lib)

  # This target replaces -lm, which would bring MinGW's runtime back.
  add_library(m INTERFACE IMPORTED)
  target_link_options(m INTERFACE -nostdlib -rtlib=none -w -fno-builtin
    ${CMAKE_CURRENT_LIST_DIR}/windows_runtime_stubs.c ${ucrt}.lib)
endif()
