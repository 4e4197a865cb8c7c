# Defines torchloop::c and, where there is a Fortran compiler, torchloop::fortran.

include(GNUInstallDirs)

add_library(torchloop_c SHARED c/calls.cpp)
target_include_directories(torchloop_c PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_link_libraries(torchloop_c PRIVATE torchloop::distributed torchloop::precompiled)
# It registers with LibTorch, so it must stay loaded.
target_link_options(torchloop_c PRIVATE LINKER:-z,nodelete
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/c/exports.map)
set_target_properties(torchloop_c PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
set(languages c)

if(CMAKE_Fortran_COMPILER_LOADED)
  set(modules ${CMAKE_CURRENT_BINARY_DIR}/modules)
  add_subdirectory(fortran)
  list(APPEND languages fortran)
endif()

foreach(language IN LISTS languages)
  add_library(torchloop::${language} ALIAS torchloop_${language})
  set_target_properties(torchloop_${language} PROPERTIES EXPORT_NAME ${language})
  if(TORCHLOOP_INSTALL)
    install(TARGETS torchloop_${language} EXPORT bindings INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
    file(RELATIVE_PATH up_to_prefix /${CMAKE_INSTALL_LIBDIR}/pkgconfig /)
    configure_file(torchloop.pc.in torchloop-${language}.pc @ONLY)
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/torchloop-${language}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
  endif()
endforeach()

if(TORCHLOOP_INSTALL)
  install(FILES torchloop.h $<$<TARGET_EXISTS:torchloop_fortran>:${modules}/torchloop.mod> TYPE INCLUDE)
  install(EXPORT bindings NAMESPACE torchloop:: FILE torchloopBindings.cmake
          DESTINATION ${CMAKE_INSTALL_DATADIR}/cmake/torchloop)
endif()
