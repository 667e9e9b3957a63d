# A project of its own, against an installed Backspool:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.20)
project(perceptron LANGUAGES CXX)

if(NOT TARGET backspool::backspool)
  find_package(backspool REQUIRED)
endif()
add_executable(perceptron perceptron.cpp)
target_link_libraries(perceptron PRIVATE backspool::backspool)
