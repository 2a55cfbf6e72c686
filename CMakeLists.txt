cmake_minimum_required(VERSION 3.21)
project(needle LANGUAGES CXX)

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
  add_library(${name} STATIC ${source}/loops/table.cpp)
  target_compile_definitions(${name} PRIVATE NEEDLE_LOOPS=${name}_loops)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

# Plainest first: of an inline function that several builds share, the linker keeps the first copy.
add_loops(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_loops(avx2 -mavx2 -mfma)
  add_loops(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mprefer-vector-width=512)
endif()

install(TARGETS _native LIBRARY DESTINATION needle/backend_cpu)
