cmake_minimum_required(VERSION 3.25)
project(starter CXX)

# An installed torchloop if there is one, and otherwise the one in this git repository.
set(TORCHLOOP_GIT "" CACHE STRING "The URL of torchloop's repository")
include(FetchContent)
if(TORCHLOOP_GIT)
  FetchContent_Declare(torchloop GIT_REPOSITORY ${TORCHLOOP_GIT} GIT_TAG origin/HEAD)
  FetchContent_MakeAvailable(torchloop)
else()
  find_package(torchloop 0.2 REQUIRED)
endif()

add_executable(train main.cpp)
target_link_libraries(train PRIVATE torchloop::precompiled)
target_precompile_headers(train PRIVATE <torch/torch.h> <torchloop/torchloop.hpp>)
