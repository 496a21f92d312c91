pkg_check_modules(API_LIBRARIES REQUIRED IMPORTED_TARGET jansson zlib libzip libxxhash)
# libunistring has no pkg-config file.
find_library(UNISTRING_LIBRARY unistring REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c *.cpp)

add_custom_command(
    OUTPUT openapi.c
    COMMAND ${CMAKE_COMMAND} -DINPUT=${CMAKE_CURRENT_SOURCE_DIR}/openapi.json -DOUTPUT=openapi.c
            -DHEADER=api/routes/routes.h -DNAME=qd_openapi_json -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
    DEPENDS openapi.json ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake)

# This library calls the functions of store.h and does not define them, so a program must link a store as well.
add_library(quantd_api STATIC ${sources} openapi.c)
target_link_libraries(quantd_api PUBLIC quantd_solver PkgConfig::API_LIBRARIES ${UNISTRING_LIBRARY})
target_compile_options(quantd_api PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-exceptions>)
# Without this, CMake leaves out -std=c++17 where it is the compiler's default, and clang-tidy assumes an older standard.
set_target_properties(quantd_api PROPERTIES CXX_EXTENSIONS OFF)
