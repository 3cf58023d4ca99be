# cmake -S . -B build -DKokkos_ROOT=/where/kokkos/is && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(heat CXX)
find_package(Kokkos REQUIRED)
add_executable(heat heat.cpp)
target_link_libraries(heat Kokkos::kokkos)
