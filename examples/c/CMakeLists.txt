cmake_minimum_required(VERSION 3.22)
project(examples C)

find_package(quantd REQUIRED)
add_executable(calibrate calibrate.c)
target_link_libraries(calibrate PRIVATE quantd::quantd)
add_executable(solve solve.c)
target_link_libraries(solve PRIVATE quantd::solver)
