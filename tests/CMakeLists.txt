pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)

# One Criterion program from every C file in the current directory.
function(quantd_add_suite name)
    file(GLOB sources CONFIGURE_DEPENDS *.c)
    add_executable(${name} ${sources})
    target_link_libraries(${name} PRIVATE ${ARGN} PkgConfig::CRITERION)
    add_test(NAME ${name} COMMAND ${name} --jobs 2)
    # Under Criterion a leak would otherwise exit 0.
    set_tests_properties(${name} PROPERTIES ENVIRONMENT ASAN_OPTIONS=abort_on_error=1)
endfunction()

file(GLOB_RECURSE suites CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */CMakeLists.txt)
list(REMOVE_ITEM suites CMakeLists.txt)
foreach(suite ${suites})
    get_filename_component(directory ${suite} DIRECTORY)
    add_subdirectory(${directory})
endforeach()
