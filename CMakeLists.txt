cmake_minimum_required(VERSION 3.21)
project(needle LANGUAGES CXX)

set(source ${PROJECT_SOURCE_DIR}/needle/backend_cpu)
set(NEEDLE_DESTINATION ${source} CACHE PATH "The folder that the extension is copied to")
set(NEEDLE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimization could move code from one instruction set's build into another's.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno -fwrapv
                    -fno-strict-aliasing)
if(NEEDLE_SANITIZE)
  add_compile_options(-O1 -g -fsanitize=${NEEDLE_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${NEEDLE_SANITIZE})
endif()

# Unless Python_EXECUTABLE names one, take the Python that the shell would run.
find_program(Python_EXECUTABLE NAMES python3 python NAMES_PER_DIR PATHS ENV PATH
             NO_DEFAULT_PATH NO_CACHE REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

function(ask_python variable package expression)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import ${package}; print(${expression})"
                  OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} cannot import ${package}. Activate the right "
                        "environment, or run: ${Python_EXECUTABLE} -m pip install ${package}")
  endif()
  set(${variable} ${answer} PARENT_SCOPE)
endfunction()

ask_python(numpy_headers numpy "numpy.get_include()")
ask_python(pybind11_folder pybind11 "pybind11.get_cmake_dir()")
find_package(pybind11 3.0.2 CONFIG REQUIRED PATHS ${pybind11_folder} NO_DEFAULT_PATH)
find_package(Threads REQUIRED)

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

# Runs in every build, even one that links nothing, since pip may have put another extension there.
add_custom_target(copy_extension ALL VERBATIM
  COMMAND ${CMAKE_COMMAND} -E make_directory ${NEEDLE_DESTINATION}
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:_native> ${NEEDLE_DESTINATION}
  COMMENT "Copying the extension to ${NEEDLE_DESTINATION}")
