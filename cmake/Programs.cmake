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

file(CONFIGURE OUTPUT libtorch_header.cpp CONTENT "")
add_library(libtorch_header OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/libtorch_header.cpp)
target_link_libraries(libtorch_header PRIVATE program_settings)
target_precompile_headers(libtorch_header PRIVATE <torch/torch.h> <nlohmann/json.hpp>)

# torchloop_header_only_program(TARGET LIBRARY...)
function(torchloop_header_only_program target)
  target_link_libraries(${target} PRIVATE program_settings ${ARGN})
  target_precompile_headers(${target} REUSE_FROM libtorch_header)
endfunction()

if(PROJECT_IS_TOP_LEVEL)
  # A precompiled header serves only code that is compiled as it was, so with no -fPIC.
  set_target_properties(torchloop_precompiled PROPERTIES POSITION_INDEPENDENT_CODE OFF
                        CXX_EXTENSIONS OFF CXX_SCAN_FOR_MODULES OFF
                        CXX_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")
  torchloop_header_only_program(torchloop_precompiled)
endif()

# torchloop_program(TARGET LIBRARY...)
function(torchloop_program target)
  torchloop_header_only_program(${target} torchloop::precompiled ${ARGN})
endfunction()
