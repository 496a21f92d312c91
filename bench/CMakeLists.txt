add_executable(bench_kernels kernels.c kernels_limits.c)
target_link_libraries(bench_kernels PRIVATE quantd_core)
