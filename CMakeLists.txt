cmake_minimum_required(VERSION 3.25)
project(backspool VERSION 0.1.0 LANGUAGES CXX)

set(BACKSPOOL_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
option(BACKSPOOL_TESTS "Build the tests" OFF)
option(BACKSPOOL_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT DEFINED CMAKE_UNITY_BUILD_BATCH_SIZE)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 14)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

# Argument structs are filled by name, and what is left out keeps its default.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
set(CMAKE_COMPILE_WARNING_AS_ERROR ${BACKSPOOL_WERROR})

include(cmake/dependencies.cmake)

# The sources directly inside the given folders.
function(sources_in result)
  list(TRANSFORM ARGN APPEND "/*.cpp")
  file(GLOB files CONFIGURE_DEPENDS ${ARGN})
  set(${result} ${files} PARENT_SCOPE)
endfunction()

# What the GPU plug-ins share with the library.
sources_in(core_sources framework/core)
add_library(backspool_core STATIC ${core_sources} framework/backends/backend.cpp)
target_include_directories(backspool_core PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_link_libraries(backspool_core PUBLIC fmt::fmt)

sources_in(cpu_sources framework/backends/cpu)
sources_in(library_sources framework/autograd framework/ops framework/backends framework/nn
           framework/data framework/data/* framework/engine models optimizers)
list(FILTER library_sources EXCLUDE REGEX "backends/backend.cpp$")
add_library(backspool STATIC ${library_sources} ${cpu_sources})
target_link_libraries(backspool PUBLIC backspool_core ${BACKSPOOL_DEPENDENCIES} ${CMAKE_DL_LIBS})
set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS "-fno-math-errno;-ffp-contract=off"
                            SKIP_UNITY_BUILD_INCLUSION ON)

include(cmake/cuda.cmake)

sources_in(cli_sources cli cli/*)
add_executable(backspool_cli ${cli_sources})
target_link_libraries(backspool_cli PRIVATE backspool)
target_compile_definitions(backspool_cli PRIVATE BACKSPOOL_VERSION="${PROJECT_VERSION}")
set_target_properties(backspool_cli PROPERTIES OUTPUT_NAME backspool)

add_custom_target(program DEPENDS backspool_cli ${plugins})

if(BACKSPOOL_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
