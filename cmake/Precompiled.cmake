# Defines torchloop::precompiled. It is built in the project that links it, even from an installed
# package, so that it has that project's compiler, flags and LibTorch.

if(TARGET torchloop::precompiled)
  return()
endif()

add_library(torchloop_precompiled STATIC EXCLUDE_FROM_ALL "${CMAKE_CURRENT_LIST_DIR}/precompiled.cpp"
            "${CMAKE_CURRENT_LIST_DIR}/precompiled_graphs.cpp")
add_library(torchloop::precompiled ALIAS torchloop_precompiled)
set_target_properties(torchloop_precompiled PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(torchloop_precompiled PUBLIC torchloop::torchloop)
target_compile_definitions(torchloop_precompiled INTERFACE TORCHLOOP_PRECOMPILED
                           PRIVATE TORCHLOOP_BUILDING_PRECOMPILED)
