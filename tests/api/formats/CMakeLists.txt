quantd_add_suite(test_formats quantd_api)
target_compile_definitions(test_formats PRIVATE INPUTS="${PROJECT_SOURCE_DIR}/tests/inputs")
