cmake_minimum_required(VERSION 3.21)
project(needle LANGUAGES NONE)

# With no compiler there is nothing to build, and needle runs on numpy. A compiler that is named, or
# is there, must work, so this only looks for one and does not try it.
if(NOT CMAKE_CXX_COMPILER AND "$ENV{CXX}" STREQUAL "")
  find_program(compiler NAMES c++ g++ clang++ PATHS ENV PATH NO_DEFAULT_PATH NO_CACHE)
  if(APPLE)  # whose c++ is a stub until the developer tools are installed
    execute_process(COMMAND xcode-select -p RESULT_VARIABLE only_a_stub OUTPUT_QUIET ERROR_QUIET)
  endif()
  if(NOT compiler OR only_a_stub)
    message(WARNING "There is no C++ compiler, so needle will run on its numpy backend.")
    return()
  endif()
endif()
enable_language(CXX)

set(NEEDLE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimisation could move code from one instruction set's build into another's.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno -fwrapv
                    -fno-strict-aliasing)
if(NEEDLE_SANITIZE)
  add_compile_options(-O1 -g -fsanitize=${NEEDLE_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${NEEDLE_SANITIZE})
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)
# Asked afresh each time: pip builds in a temporary environment, where a cached path goes stale.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import numpy; print(numpy.get_include())"
                OUTPUT_VARIABLE numpy_headers OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)

set(source needle/backend_cpu)
file(GLOB kernels CONFIGURE_DEPENDS ${source}/*.cpp ${source}/python/*.cpp)
pybind11_add_module(_native NO_EXTRAS ${kernels})
target_include_directories(_native SYSTEM PRIVATE ${numpy_headers})
target_link_libraries(_native PRIVATE Threads::Threads)

function(add_loops name)
  set(flags ${ARGN})
  if(APPLE)  # which may compile a file for two architectures at once
    list(TRANSFORM flags PREPEND "SHELL:-Xarch_x86_64 ")
  endif()
  add_library(${name} STATIC ${source}/loops/table.cpp)
  target_compile_definitions(${name} PRIVATE NEEDLE_LOOPS=${name}_loops)
  target_compile_options(${name} PRIVATE ${flags})
  # On Arm, GCC would otherwise move a tile's loads so far ahead that its sums spill.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  target_link_libraries(_native PRIVATE ${name})
  # Of a function that was not inlined, such as std::min, the linker keeps one copy for all callers,
  # and might keep one with AVX in it. So each build's copies are made private to it. macOS has no
  # objcopy, and there the first copy wins: the plainest build must come first.
  if(flags AND NOT APPLE)
    add_custom_command(TARGET ${name} POST_BUILD VERBATIM COMMAND ${CMAKE_OBJCOPY} --wildcard
      --keep-global-symbol=*${name}_loops* --remove-section=.group $<TARGET_FILE:${name}>)
  endif()
endfunction()

add_loops(baseline)
# The question that dispatch.cpp asks: what the compiler builds for, whatever machine it runs on.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" builds_for_x86)
if(builds_for_x86 OR "x86_64" IN_LIST CMAKE_OSX_ARCHITECTURES)
  add_loops(avx2 -mavx2 -mfma)
  add_loops(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mprefer-vector-width=512)
endif()

install(TARGETS _native LIBRARY DESTINATION needle/backend_cpu)
