# The installed package names no path of this machine: it finds its dependencies anew.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/torchloop)
install(DIRECTORY include/ TYPE INCLUDE)
install(TARGETS torchloop torchloop_distributed EXPORT torchloop
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT torchloop NAMESPACE torchloop:: FILE torchloopTargets.cmake
        DESTINATION ${package_dir})
# A later release serves a program too, with the upgrade steps of CHANGELOG.md.
write_basic_package_version_file(torchloopConfigVersion.cmake COMPATIBILITY AnyNewerVersion
                                 ARCH_INDEPENDENT)
install(FILES cmake/torchloopConfig.cmake cmake/LibTorch.cmake cmake/Engines.cmake
              cmake/Precompiled.cmake cmake/precompiled.cpp cmake/precompiled_graphs.cpp
              ${PROJECT_BINARY_DIR}/torchloopConfigVersion.cmake DESTINATION ${package_dir})
install(FILES LICENSE TYPE DOC)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME torchloop-${PROJECT_VERSION})
  include(CPack)
endif()
