# A project of its own against an installed torchloop, and part of torchloop's examples.

if(NOT TARGET torchloop::fortran)
  cmake_minimum_required(VERSION 3.25)
  project(solver LANGUAGES Fortran)
  find_package(torchloop 0.2 REQUIRED)
endif()

find_package(MPI REQUIRED COMPONENTS Fortran)
add_executable(fortran solver.f90)
target_link_libraries(fortran PRIVATE torchloop::fortran MPI::MPI_Fortran)
target_compile_options(fortran PRIVATE
  "$<$<Fortran_COMPILER_ID:GNU>:-std=f2018;-Wall;-fcheck=all;-ffpe-trap=invalid,zero,overflow>")
