quantd_add_suite(test_solver quantd_solver)
target_sources(test_solver PRIVATE ../fixture.c)
