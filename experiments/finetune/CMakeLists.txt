# A project of its own, against an installed Backspool:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.20)
project(finetune LANGUAGES CXX)

if(NOT TARGET backspool::backspool)
  find_package(backspool REQUIRED)
endif()
add_executable(finetune finetune.cpp)
target_link_libraries(finetune PRIVATE backspool::backspool)
