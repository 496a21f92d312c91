# What `cmake --install` and the .deb hold.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# The shared library is made of the objects that the daemon links statically, but exports only the functions marked
# QD_API. The linker drops the code that those never call, so the library does not need OpenBLAS.
add_library(libquantd SHARED $<TARGET_OBJECTS:quantd_core>)
set_target_properties(libquantd PROPERTIES OUTPUT_NAME quantd EXPORT_NAME quantd LINKER_LANGUAGE C
                      VERSION ${PROJECT_VERSION} SOVERSION 0 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(libquantd INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(libquantd PRIVATE m)
target_link_options(libquantd PRIVATE LINKER:--gc-sections)

# The solver's library has its own hidden copy of the parts of libquantd that it calls.
add_library(libquantd_solver SHARED $<TARGET_OBJECTS:quantd_solver>)
set_target_properties(libquantd_solver PROPERTIES OUTPUT_NAME quantd-solver EXPORT_NAME solver LINKER_LANGUAGE C
                      VERSION ${PROJECT_VERSION} SOVERSION 0 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(libquantd_solver INTERFACE libquantd PRIVATE quantd_core PkgConfig::OPENBLAS)
target_link_options(libquantd_solver PRIVATE LINKER:--gc-sections LINKER:--exclude-libs,ALL)

set(cmake_files ${CMAKE_INSTALL_LIBDIR}/cmake/quantd)
write_basic_package_version_file(quantdConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
file(RELATIVE_PATH prefix_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(quantd.pc.in quantd.pc @ONLY)
configure_file(quantd-solver.pc.in quantd-solver.pc @ONLY)

install(TARGETS libquantd libquantd_solver EXPORT quantd)
install(EXPORT quantd NAMESPACE quantd:: FILE quantdConfig.cmake DESTINATION ${cmake_files})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/quantdConfigVersion.cmake DESTINATION ${cmake_files})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/quantd.pc ${CMAKE_CURRENT_BINARY_DIR}/quantd-solver.pc
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/core/include/quantd TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC RENAME copyright)

if(NOT QUANTD_DAEMON)
    return()
endif()

install(TARGETS quantd)
install(FILES quantd.service DESTINATION lib/systemd/system)
install(FILES ${PROJECT_SOURCE_DIR}/README.md TYPE DOC)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs TYPE DOC)

if(NOT CMAKE_CROSSCOMPILING)
    add_custom_command(
        OUTPUT quantd.1
        COMMAND ${CMAKE_COMMAND} -DDAEMON=$<TARGET_FILE:quantd> -DVERSION=${PROJECT_VERSION}
                -P ${CMAKE_CURRENT_SOURCE_DIR}/man_page.cmake
        DEPENDS quantd quantd.1.in man_page.cmake)
    add_custom_target(man_page ALL DEPENDS quantd.1)
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/quantd.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
endif()

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The quantd maintainers")
set(CPACK_PACKAGE_DESCRIPTION "A daemon that calibrates ranges, quantizes tensors and stores quantized weights,\n\
with the same bits as ONNX Runtime, PyTorch or TensorFlow; and its C library.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# The serial build of OpenBLAS would satisfy the linker, and gives wrong products when threads share it.
set(CPACK_DEBIAN_PACKAGE_DEPENDS libopenblas0-pthread)
include(CPack)
