# The suite runs inside a PostgreSQL server that the script starts for it.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(test_store ${sources})
target_link_libraries(test_store PRIVATE quantd_store PkgConfig::CRITERION)
add_test(NAME test_store
         COMMAND python3 ${PROJECT_SOURCE_DIR}/tests/support/postgres.py $<TARGET_FILE:test_store> --jobs 2)
set_tests_properties(test_store PROPERTIES ENVIRONMENT ASAN_OPTIONS=abort_on_error=1)
