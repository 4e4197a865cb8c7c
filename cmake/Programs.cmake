# What the examples, tests and benchmarks share: flags, ccache and one precompiled header.

option(TORCHLOOP_WERROR "Treat warnings as errors" OFF)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

find_program(TORCHLOOP_CCACHE ccache)
if(TORCHLOOP_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${TORCHLOOP_CCACHE}
      sloppiness=pch_defines,time_macros,include_file_mtime,include_file_ctime depend_mode=true)
endif()

add_library(program_settings INTERFACE)
target_link_libraries(program_settings INTERFACE torchloop::distributed)
target_include_directories(program_settings INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_options(program_settings INTERFACE -Wall -Wextra -Wpedantic -Wconversion -Wshadow
                       $<$<BOOL:${TORCHLOOP_WERROR}>:-Werror>)
# The library goes into that for C too, and a precompiled header serves only code that is compiled as it was.
target_compile_options(program_settings INTERFACE -fPIC -fno-semantic-interposition)

# Tests and examples spend their time in the library and in LibTorch. So a build of the tests leaves
# their own files unoptimized, which halves its time. Benchmarks are never built so.
if(TORCHLOOP_BUILD_TESTS AND NOT TORCHLOOP_BUILD_BENCHMARKS)
  set(optimize_only_library ON)
endif()
add_library(program_files INTERFACE)
target_link_libraries(program_files INTERFACE program_settings)
target_compile_options(program_files INTERFACE $<$<BOOL:${optimize_only_library}>:-O0>)

file(CONFIGURE OUTPUT libtorch_header.cpp CONTENT "")
add_library(libtorch_header OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/libtorch_header.cpp)
target_link_libraries(libtorch_header PRIVATE program_files)
target_precompile_headers(libtorch_header PRIVATE <torch/torch.h> <nlohmann/json.hpp>)

if(PROJECT_IS_TOP_LEVEL)
  set_target_properties(torchloop_precompiled PROPERTIES CXX_EXTENSIONS OFF CXX_SCAN_FOR_MODULES OFF
                        CXX_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")
  target_link_libraries(torchloop_precompiled PRIVATE program_settings)
  if(NOT optimize_only_library)
    target_precompile_headers(torchloop_precompiled REUSE_FROM libtorch_header)
  endif()
  if(TARGET torchloop_c)
    target_link_libraries(torchloop_c PRIVATE program_settings)
  endif()
endif()

# torchloop_program(TARGET LIBRARY...)
function(torchloop_program target)
  target_link_libraries(${target} PRIVATE program_files torchloop::precompiled ${ARGN})
  target_precompile_headers(${target} REUSE_FROM libtorch_header)
  # Of an inline function's copies the linker takes the first, which must be the optimized one.
  if(optimize_only_library)
    target_link_options(${target} PRIVATE "$<TARGET_OBJECTS:torchloop_precompiled>")
  endif()
endfunction()
