# A plain program, so that it can be cross-compiled and run under an emulator.
add_executable(compare_kernels compare.c cases.c)
target_link_libraries(compare_kernels PRIVATE quantd_core)
add_test(NAME compare_kernels COMMAND compare_kernels)
