pkg_check_modules(API_LIBRARIES REQUIRED IMPORTED_TARGET jansson zlib libzip libxxhash)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c *.cpp)

# Whoever links this also links a store: the functions of store.h.
add_library(quantd_api STATIC ${sources})
target_link_libraries(quantd_api PUBLIC quantd_core PkgConfig::API_LIBRARIES)
