pkg_check_modules(API_LIBRARIES REQUIRED IMPORTED_TARGET jansson zlib libzip libxxhash)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c *.cpp)

add_custom_command(
    OUTPUT openapi.c
    COMMAND ${CMAKE_COMMAND} -DINPUT=${CMAKE_CURRENT_SOURCE_DIR}/openapi.json -DOUTPUT=openapi.c -DHEADER=api/openapi.h
            -DNAME=qd_openapi_json -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
    DEPENDS openapi.json ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake)

# Whoever links this also links a store: the functions of store.h.
add_library(quantd_api STATIC ${sources} openapi.c)
target_link_libraries(quantd_api PUBLIC quantd_core PkgConfig::API_LIBRARIES)
target_compile_options(quantd_api PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-exceptions>)
# This puts -std=c++17 on the command line even where it is the default, as clang-tidy needs.
set_target_properties(quantd_api PROPERTIES CXX_EXTENSIONS OFF)

# Dragonbox finds a float's digits several times as fast as the standard library, which gives the same ones where
# there is no package for it (Ubuntu 22.04). Only its header is used.
find_package(dragonbox QUIET)
if(dragonbox_FOUND)
    target_link_libraries(quantd_api PRIVATE dragonbox::dragonbox)
    set_source_files_properties(formats/text/number_text.cpp PROPERTIES COMPILE_DEFINITIONS QD_HAVE_DRAGONBOX)
endif()
