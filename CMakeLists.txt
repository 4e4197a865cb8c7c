cmake_minimum_required(VERSION 3.25)

file(STRINGS include/torchloop/core/version.hpp version_line REGEX "string_view version")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(torchloop VERSION ${version} LANGUAGES CXX
        DESCRIPTION "Device-portable training loops over LibTorch")

option(TORCHLOOP_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(TORCHLOOP_BUILD_TESTS "Build the tests" OFF)
option(TORCHLOOP_BUILD_BENCHMARKS "Build the benchmarks" OFF)
option(TORCHLOOP_INSTALL "Generate install and CPack rules" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL)
  # Last, so that what the user points to wins: an active environment, then the scripts' own.
  set(cache_home "$ENV{XDG_CACHE_HOME}")
  if(NOT cache_home)
    set(cache_home "$ENV{HOME}/.cache")
  endif()
  get_filename_component(default_prefix "${cache_home}/torchloop/default" REALPATH)
  list(PREPEND CMAKE_SYSTEM_PREFIX_PATH $ENV{CONDA_PREFIX} "${default_prefix}")
endif()

include(cmake/Dependencies.cmake)
include(cmake/LibTorch.cmake)
include(cmake/Engines.cmake)
if(NOT TARGET nlohmann_json::nlohmann_json)
  torchloop_require(nlohmann_json)
endif()

add_library(torchloop INTERFACE)
add_library(torchloop::torchloop ALIAS torchloop)
target_compile_features(torchloop INTERFACE cxx_std_20)
target_include_directories(torchloop INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(torchloop INTERFACE torchloop::libtorch nlohmann_json::nlohmann_json)

add_library(torchloop_distributed INTERFACE)
add_library(torchloop::distributed ALIAS torchloop_distributed)
set_target_properties(torchloop_distributed PROPERTIES EXPORT_NAME distributed)
target_link_libraries(torchloop_distributed INTERFACE torchloop torchloop::engines)

include(cmake/Precompiled.cmake)

if(TORCHLOOP_INSTALL)
  include(cmake/Install.cmake)
endif()

if(TORCHLOOP_BUILD_EXAMPLES OR TORCHLOOP_BUILD_TESTS OR TORCHLOOP_BUILD_BENCHMARKS)
  include(cmake/Programs.cmake)
  add_subdirectory(examples)
endif()
if(TORCHLOOP_BUILD_BENCHMARKS OR TORCHLOOP_BUILD_TESTS)
  add_subdirectory(benchmarks)
endif()
if(TORCHLOOP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
