# Defines torchloop::libtorch. LibTorch's own package is only used to find its place: loading it
# needs a CUDA compiler for a CUDA build, and sets flags for the whole project.

if(TARGET torchloop::libtorch)
  return()
endif()

block(SCOPE_FOR VARIABLES)
  find_path(Torch_DIR TorchConfig.cmake PATHS ${CMAKE_PREFIX_PATH} ${CMAKE_SYSTEM_PREFIX_PATH}
            PATH_SUFFIXES share/cmake/Torch Torch
            HINTS ${Torch_ROOT} ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH NO_DEFAULT_PATH)
  if(NOT Torch_DIR)
    message(FATAL_ERROR "torchloop needs LibTorch 2.10 or later. Set CMAKE_PREFIX_PATH to a conda "
            "environment that has it, an unpacked LibTorch, or the torch folder of PyTorch's wheel.")
  endif()
  include("${Torch_DIR}/TorchConfigVersion.cmake")
  if(PACKAGE_VERSION VERSION_LESS 2.10)
    message(FATAL_ERROR "torchloop needs LibTorch 2.10 or later; ${Torch_DIR} has ${PACKAGE_VERSION}")
  endif()

  get_filename_component(prefix "${Torch_DIR}/../../.." ABSOLUTE)
  set(library "${prefix}/lib/${CMAKE_SHARED_LIBRARY_PREFIX}")
  set(suffix "${CMAKE_SHARED_LIBRARY_SUFFIX}")
  find_package(Threads REQUIRED)

  add_library(torchloop::libtorch INTERFACE IMPORTED GLOBAL)
  target_include_directories(torchloop::libtorch INTERFACE
                             "${prefix}/include" "${prefix}/include/torch/csrc/api/include")
  target_link_libraries(torchloop::libtorch INTERFACE
                        "${library}torch_cpu${suffix}" "${library}c10${suffix}" Threads::Threads)
  # A conda LibTorch needs the environment's libstdc++, which may be newer than the compiler's.
  target_link_directories(torchloop::libtorch INTERFACE "${prefix}/lib")

  # Nothing refers to these by name, so a linker would drop them, and the accelerator with them.
  set(unnamed "${library}torch_cuda${suffix}" "${library}torch_hip${suffix}" "${library}torch_xpu${suffix}")
  # A wheel's NVRTC and cuDNN open these by name alone, and find them only if they are loaded.
  set(wheels "${prefix}/../nvidia")
  cmake_path(NORMAL_PATH wheels)
  set(nvrtc "")
  if(EXISTS "${library}torch_cuda${suffix}")
    file(GLOB nvrtc "${wheels}/*/lib/libnvrtc.so.*[0-9]" "${wheels}/*/lib/libnvrtc-builtins.so.*[0-9]")
  endif()
  foreach(file IN LISTS unnamed nvrtc)
    if(EXISTS "${file}")
      cmake_path(GET file PARENT_PATH folder)
      target_link_directories(torchloop::libtorch INTERFACE "${folder}")
      target_link_libraries(torchloop::libtorch INTERFACE "-Wl,--push-state,--no-as-needed,${file},--pop-state")
      # The linker may find other copies of NCCL and the like than LibTorch will load by its RPATH.
      target_link_options(torchloop::libtorch INTERFACE LINKER:--allow-shlib-undefined)
    endif()
  endforeach()

  if(EXISTS "${library}torch_cuda${suffix}")
    target_link_libraries(torchloop::libtorch INTERFACE "${library}c10_cuda${suffix}")
    # Only the backends need CUDA's headers: a wheel's, a conda environment's or the toolkit's.
    find_path(TORCHLOOP_CUDA_INCLUDE_DIR crt/host_config.h
      HINTS "${wheels}/cu13" "${wheels}/cuda_nvcc" "${prefix}" ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH
      PATHS /usr/local/cuda
      PATH_SUFFIXES include targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include targets/sbsa-linux/include)
    if(TORCHLOOP_CUDA_INCLUDE_DIR)
      find_library(TORCHLOOP_CUDA_RUNTIME NAMES cudart libcudart.so.13 libcudart.so.12 REQUIRED
                   HINTS "${wheels}/cu13" "${wheels}/cuda_runtime" "${TORCHLOOP_CUDA_INCLUDE_DIR}/.."
                   PATH_SUFFIXES lib lib64 NAMES_PER_DIR)
      # For CUDA 12, each wheel has a folder of its own.
      file(GLOB wheel_headers "${wheels}/cu*/include")
      target_include_directories(torchloop::libtorch INTERFACE "${TORCHLOOP_CUDA_INCLUDE_DIR}" ${wheel_headers})
      target_link_libraries(torchloop::libtorch INTERFACE "${TORCHLOOP_CUDA_RUNTIME}")
      target_compile_definitions(torchloop::libtorch INTERFACE TORCHLOOP_WITH_CUDA)
      find_path(TORCHLOOP_NCCL_INCLUDE_DIR nccl.h HINTS "${wheels}/nccl" "${prefix}" PATH_SUFFIXES include)
    else()
      message(WARNING "torchloop: CUDA's headers were not found, so tl::captured and NCCL are off. "
              "Beside PyTorch's wheel, run pip install torch 'cuda-toolkit[crt,cccl]'; otherwise set CUDA_HOME.")
    endif()
  endif()
endblock()
