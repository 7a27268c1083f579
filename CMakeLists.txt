cmake_minimum_required(VERSION 3.20)
project(gpiqa_kernels LANGUAGES NONE)

include(CheckLanguage)
check_language(C)
if(CMAKE_C_COMPILER)
  enable_language(C)
endif()
if(NOT CMAKE_C_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(WARNING "Neither GCC nor Clang was found: gpiqa will have only its plain engine.")
  return()
endif()

option(GPIQA_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(GPIQA_CHECK_PROGRAM "Build the stand-alone kernel check" OFF)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Without FMA contraction, all tile sizes round identically, which batch invariance requires.
add_compile_options(-Wall -ffp-contract=off -fno-math-errno -fno-strict-aliasing)
if(GPIQA_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_definitions(GPIQA_FAST_BUILD)
  add_link_options(-fsanitize=address,undefined)
else()
  add_compile_options(-O2)
endif()

set(cpu_directory ${CMAKE_CURRENT_SOURCE_DIR}/gpiqa_ort/kernels/cpu)
set(ops_directory ${CMAKE_CURRENT_SOURCE_DIR}/gpiqa_ort/kernels/ops)
add_library(cpu_kernels STATIC ${cpu_directory}/dispatch.c)
if(NOT WIN32)
  target_link_libraries(cpu_kernels PUBLIC m)
endif()

include(CheckCSourceCompiles)
include(CheckSymbolExists)

# Compile the drivers with isa/<header> into the object library <name>, which defines kernels_<name>.
function(add_kernel_table name header)
  add_library(${name} OBJECT ${cpu_directory}/kernel_table.c)
  target_compile_definitions(${name} PRIVATE ISA_NAME=${name} ISA_HEADER="isa/${header}")
endfunction()

# Build the kernels for one instruction set, and define GPIQA_HAS_<NAME> for dispatch.c. Omit the
# instruction set if the compiler rejects FLAGS or the assembler rejects INSTRUCTION.
function(add_instruction_set name header)
  cmake_parse_arguments(PARSE_ARGV 2 isa "" INSTRUCTION FLAGS)
  string(TOUPPER GPIQA_HAS_${name} is_supported)
  list(JOIN isa_FLAGS " " CMAKE_REQUIRED_FLAGS)
  string(REPLACE "SHELL:" "" CMAKE_REQUIRED_FLAGS "${CMAKE_REQUIRED_FLAGS}")
  check_c_source_compiles("int main(void) { __asm__(\"${isa_INSTRUCTION}\"); }" ${is_supported})
  if(NOT ${is_supported})
    message(WARNING "The compiler does not support ${name}: gpiqa will not have those kernels.")
    return()
  endif()
  add_kernel_table(${name} ${header})
  target_compile_options(${name} PRIVATE ${isa_FLAGS})
  target_compile_definitions(cpu_kernels PRIVATE ${is_supported})
  target_sources(cpu_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

check_symbol_exists(__x86_64__ "" GPIQA_X86)
check_symbol_exists(__aarch64__ "" GPIQA_AARCH64)
add_instruction_set(portable portable.h)
if(GPIQA_AARCH64)
  if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
    # Scheduling before register allocation hoists a tile's loads, and then spills its sums.
    set(neon_flags -fno-schedule-insns)
    set(dotprod_flags -march=armv8.2-a+dotprod)
  else()
    # zig cc rejects that -march, and Apple's Clang rejects zig's -mcpu.
    set(dotprod_flags "SHELL:-Xclang -target-feature -Xclang +dotprod")
  endif()
  add_instruction_set(neon neon.h FLAGS ${neon_flags})
  add_instruction_set(neondot neondot.h FLAGS ${neon_flags} ${dotprod_flags}
    INSTRUCTION "sdot v0.4s, v0.16b, v0.16b")
endif()
if(GPIQA_X86)
  add_instruction_set(avx2 avx2.h FLAGS -mavx2 -mfma -mf16c)
  add_instruction_set(avxvnni avxvnni.h FLAGS -mavx2 -mfma -mf16c -mavxvnni
    INSTRUCTION "{vex} vpdpbusd %ymm0, %ymm0, %ymm0")
  add_instruction_set(avx512vnni avx512vnni.h
    FLAGS -mfma -mf16c -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni
    INSTRUCTION "vpdpbusd %zmm0, %zmm0, %zmm0")
endif()

add_library(gpiqa_kernels MODULE
  ${ops_directory}/library.c ${ops_directory}/linear_op.c
  ${ops_directory}/attention_op.c ${ops_directory}/reduce_logits_op.c
  ${ops_directory}/recurrent_ops.c)
# The file name is the same on every platform: the loaders take a full path and ignore the suffix.
set_target_properties(gpiqa_kernels PROPERTIES PREFIX "lib" SUFFIX ".so")
target_link_libraries(gpiqa_kernels PRIVATE cpu_kernels)
install(TARGETS gpiqa_kernels DESTINATION gpiqa_ort/kernels)

if(GPIQA_CHECK_PROGRAM)
  # The GEMM driver with plain-C microkernels, which the library does not contain. Its tile is
  # four vectors wide, unlike that of any x86 instruction set.
  add_kernel_table(generic_gemm portable.h)
  target_compile_definitions(generic_gemm PRIVATE FORCE_GEMM NR=16 GPIQA_FAST_BUILD)
  add_executable(check_kernels tests/c/check_kernels.c)
  target_include_directories(check_kernels PRIVATE ${cpu_directory})
  target_link_libraries(check_kernels PRIVATE cpu_kernels generic_gemm)
  if(GPIQA_X86 AND GPIQA_SANITIZE)
    # The VNNI headers, with plain C in place of the instructions that this CPU may lack.
    foreach(name avxvnni avx512vnni)
      add_kernel_table(emulated_${name} emulated_vnni.h)
      target_compile_definitions(emulated_${name} PRIVATE VNNI_HEADER="isa/${name}.h")
      target_compile_options(emulated_${name} PRIVATE -mavx2 -mfma -mf16c -Wno-psabi)
      target_include_directories(emulated_${name} PRIVATE tests/c ${cpu_directory})
      target_link_libraries(check_kernels PRIVATE emulated_${name})
    endforeach()
    target_include_directories(emulated_avx512vnni PRIVATE tests/c/avx512_shim)
    target_compile_definitions(check_kernels PRIVATE HAS_EMULATED_VNNI)
  endif()
endif()
