# Defines torchloop::engines: the transports between processes that this machine has.

if(TARGET torchloop::engines)
  return()
endif()

block(SCOPE_FOR VARIABLES)
  add_library(torchloop::engines INTERFACE IMPORTED GLOBAL)

  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
  if(MPI_CXX_FOUND)
    target_link_libraries(torchloop::engines INTERFACE MPI::MPI_CXX)
    target_compile_definitions(torchloop::engines INTERFACE TORCHLOOP_WITH_MPI)
    # MPI's flags put its folder first on the run path, and a conda one may hold another LibTorch.
    get_target_property(folders torchloop::libtorch INTERFACE_LINK_DIRECTORIES)
    list(GET folders 0 libtorch_folder)
    target_link_options(torchloop::engines INTERFACE "LINKER:-rpath,${libtorch_folder}")
  endif()

  if(TORCHLOOP_NCCL_INCLUDE_DIR)
    target_include_directories(torchloop::engines INTERFACE "${TORCHLOOP_NCCL_INCLUDE_DIR}")
    target_compile_definitions(torchloop::engines INTERFACE TORCHLOOP_WITH_NCCL USE_C10D_NCCL)
  endif()
endblock()
