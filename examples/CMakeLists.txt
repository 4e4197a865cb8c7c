torchloop_require(CLI11)
find_package(ZLIB REQUIRED)

add_library(example_idx STATIC EXCLUDE_FROM_ALL common/idx.cpp)
target_link_libraries(example_idx PRIVATE program_settings ZLIB::ZLIB)

add_library(example_flags STATIC EXCLUDE_FROM_ALL common/flags.cpp)
target_link_libraries(example_flags PRIVATE program_files CLI11::CLI11)

add_library(example_common STATIC EXCLUDE_FROM_ALL common/job.cpp)
torchloop_program(example_common example_flags)

foreach(name fashion_mnist linear_regression simple_cnn unet devices finetune text gan online
             sac pinn in_situ from_python)
  add_executable(${name} ${name}/main.cpp)
  torchloop_program(${name} example_common example_idx)
  if(NOT TORCHLOOP_BUILD_EXAMPLES)
    set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()
endforeach()

if(TARGET torchloop::fortran)
  find_package(MPI QUIET COMPONENTS Fortran)
  if(MPI_Fortran_HAVE_F08_MODULE)
    add_subdirectory(fortran)
  endif()
endif()
