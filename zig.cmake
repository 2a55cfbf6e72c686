# A CMake toolchain file for the compiler in PyPI's ziglang, which needs no other tool.
#
#   cmake -B build -GNinja --toolchain zig.cmake -DZIG=/path/to/zig [-DZIG_TARGET=x86_64-windows-gnu]
if(NOT ZIG_TARGET)
  set(ZIG_TARGET native)
endif()
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG ZIG_TARGET)

# zig takes the same options for every system, so CMake is told of none and looks for none's tools.
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_CXX_CREATE_SHARED_MODULE "<CMAKE_CXX_COMPILER> -shared <LANGUAGE_COMPILE_FLAGS> \
<LINK_FLAGS> -o <TARGET> <OBJECTS> <LINK_LIBRARIES>")
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)

# By default, zig builds for this very CPU, with debug information, and without -O, with UBSan.
set(CMAKE_CXX_COMPILER ${ZIG} c++ -target ${ZIG_TARGET} -mcpu=baseline)
set(CMAKE_CXX_FLAGS_INIT "-g0 -fno-sanitize=undefined")
set(CMAKE_MODULE_LINKER_FLAGS_RELEASE_INIT -s)

# CMake's probes must not link a program, for which zig would compile a second libc++.
set(CMAKE_CXX_COMPILER_ID_FLAGS_ALWAYS -c)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "\"${ZIG}\" ar rc <TARGET> <OBJECTS>")
