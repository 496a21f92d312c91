pkg_check_modules(DATABASES REQUIRED IMPORTED_TARGET sqlite3 libpq)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(MICROHTTPD REQUIRED IMPORTED_TARGET libmicrohttpd gnutls)

file(GLOB_RECURSE store_sources CONFIGURE_DEPENDS store/*.c)
add_library(quantd_store STATIC ${store_sources})
target_link_libraries(quantd_store PUBLIC quantd_core PkgConfig::DATABASES PkgConfig::XXHASH)

file(GLOB page_parts CONFIGURE_DEPENDS web/*)
add_custom_command(
    OUTPUT page.c
    COMMAND ${CMAKE_COMMAND} -DOUTPUT=page.c -P ${CMAKE_CURRENT_SOURCE_DIR}/web/assemble.cmake
    DEPENDS ${page_parts} ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake)

file(GLOB sources CONFIGURE_DEPENDS *.c access/*.c http/*.c resources/*.c)
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/main.c)
add_library(quantd_server STATIC ${sources} page.c)
target_link_libraries(quantd_server PUBLIC quantd_api quantd_store PkgConfig::MICROHTTPD)

add_executable(quantd main.c)
set_target_properties(quantd PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(quantd PRIVATE quantd_server)
