# descriptors.cpp needs nothing of C++ at run time, and that compiler's folders may be another system's.
set(CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES "")
set(CMAKE_CXX_IMPLICIT_LINK_LIBRARIES "")

list(TRANSFORM CMAKE_Fortran_IMPLICIT_LINK_DIRECTORIES APPEND /include OUTPUT_VARIABLE folders)
find_file(TORCHLOOP_FORTRAN_BINDING ISO_Fortran_binding.h REQUIRED
          HINTS ${folders} ${CMAKE_Fortran_IMPLICIT_INCLUDE_DIRECTORIES})
add_library(torchloop_fortran SHARED torchloop.f90 descriptors.cpp)
set_target_properties(torchloop_fortran PROPERTIES Fortran_MODULE_DIRECTORY ${modules}
                      LINKER_LANGUAGE Fortran INSTALL_RPATH $ORIGIN)
# Threads call it, so no variable may be static.
target_compile_options(torchloop_fortran PRIVATE $<$<COMPILE_LANG_AND_ID:Fortran,GNU>:-frecursive -std=f2018 -Wall>)
target_compile_definitions(torchloop_fortran PRIVATE
                           $<$<COMPILE_LANGUAGE:CXX>:TORCHLOOP_FORTRAN_BINDING="${TORCHLOOP_FORTRAN_BINDING}">)
target_include_directories(torchloop_fortran INTERFACE $<BUILD_INTERFACE:${modules}>)
target_link_libraries(torchloop_fortran PRIVATE torchloop_c)
