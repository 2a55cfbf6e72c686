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
set_property(GLOBAL PROPERTY TARGET_SUPPORTS_SHARED_LIBS ON)  # which zig.cmake's system does not say
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno -fwrapv
                    -fno-strict-aliasing)
if(NEEDLE_SANITIZE)
  add_compile_options(-O1 -g -fsanitize=${NEEDLE_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${NEEDLE_SANITIZE})
endif()

# Unless Python_EXECUTABLE names one, take the Python that the shell would run.
find_program(Python_EXECUTABLE NAMES python3 python NAMES_PER_DIR PATHS ENV PATH
             NO_DEFAULT_PATH NO_CACHE REQUIRED)

# A build for another system sets these variables itself, with -D.
function(ask_python variable package expression)
  if(DEFINED ${variable})
    return()
  endif()
  execute_process(COMMAND ${Python_EXECUTABLE} -X utf8 -c "import ${package}; print(${expression})"
                  OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE ENCODING UTF-8
                  RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} cannot import ${package}. Activate the right "
                        "environment, or run: ${Python_EXECUTABLE} -m pip install ${package}")
  endif()
  string(REPLACE "\\" "/" answer "${answer}")
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(NEEDLE_SUFFIX sysconfig "sysconfig.get_config_var('EXT_SUFFIX')")
ask_python(NEEDLE_PYTHON_HEADERS sysconfig "sysconfig.get_path('include')")
ask_python(NEEDLE_NUMPY_HEADERS numpy "numpy.get_include()")
ask_python(NEEDLE_PYBIND11_HEADERS pybind11 "pybind11.get_include()")
include_directories(SYSTEM ${NEEDLE_PYTHON_HEADERS} ${NEEDLE_NUMPY_HEADERS}
                    ${NEEDLE_PYBIND11_HEADERS})

# A module exports only its PyInit function, so that no other library runs its code.
if(NEEDLE_SUFFIX MATCHES "pyd$")
  ask_python(NEEDLE_PYTHON_LIBRARY sys
             "sys.base_prefix + '/libs/python%d%d.lib' % sys.version_info[:2]")
  link_libraries(${NEEDLE_PYTHON_LIBRARY})
  add_compile_definitions(MS_WIN64)  # which Python 3.11's headers define only for MSVC
elseif(NEEDLE_SUFFIX MATCHES "darwin")
  # zig ignores the list, and leaves it to hidden visibility. scripts/macos checks the result.
  file(CONFIGURE OUTPUT exports.txt CONTENT "_PyInit_*\n")
  add_link_options(LINKER:-undefined,dynamic_lookup
                   LINKER:-exported_symbols_list,${PROJECT_BINARY_DIR}/exports.txt)
else()
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit_*; local: *; };")
  add_link_options(-pthread LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.map)
endif()

function(add_module name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX ${NEEDLE_SUFFIX})
  # Runs in every build, even one that links nothing, since pip may have put another module there.
  add_custom_target(copy${name} ALL VERBATIM
    COMMAND ${CMAKE_COMMAND} -E make_directory ${NEEDLE_DESTINATION}
    COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:${name}> ${NEEDLE_DESTINATION}
    COMMENT "Copying ${name} to ${NEEDLE_DESTINATION}")
endfunction()

# Each instruction set's loops are a module of their own. Were they linked together, the linker
# would keep one copy of a function such as std::min for all callers, and it might hold AVX.
function(add_loops name)
  set(flags ${ARGN})
  if(APPLE)  # which may compile a file for two architectures at once
    list(TRANSFORM flags PREPEND "SHELL:-Xarch_x86_64 ")
  endif()
  add_module(_native_${name} ${source}/loops/table.cpp)
  target_compile_definitions(_native_${name} PRIVATE NEEDLE_ISA="${name}"
                             NEEDLE_INIT=PyInit__native_${name})
  # On Arm, GCC would otherwise move a tile's loads so far ahead that its sums spill.
  target_compile_options(_native_${name} PRIVATE ${flags}
                         $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endfunction()

add_loops(baseline)
# The question that dispatch.cpp asks: what the compiler builds for, whatever machine it runs on.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" builds_for_x86)
if(builds_for_x86 OR "x86_64" IN_LIST CMAKE_OSX_ARCHITECTURES)
  add_loops(avx2 -mavx2 -mfma)
  add_loops(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mprefer-vector-width=512)
endif()

file(GLOB kernels CONFIGURE_DEPENDS ${source}/*.cpp ${source}/python/*.cpp)
add_module(_native ${kernels})

# A hash of the loops' source, by which _native refuses a module that another build left behind.
file(GLOB loops CONFIGURE_DEPENDS ${source}/loops/* ${source}/loops.h ${source}/view.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${loops})
foreach(path IN LISTS loops)
  file(SHA1 ${path} file_hash)
  string(SHA1 hash "${hash}${file_hash}")
endforeach()
set_property(SOURCE ${source}/loops/table.cpp ${source}/dispatch.cpp
             PROPERTY COMPILE_DEFINITIONS NEEDLE_LOOPS_HASH="${hash}")
