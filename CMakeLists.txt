cmake_minimum_required(VERSION 3.25)
project(backspool VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "A small, fast autograd engine that trains and runs language models")

option(BACKSPOOL_TESTS "Build the tests" OFF)
option(BACKSPOOL_WERROR "Treat warnings as errors" OFF)
set(BACKSPOOL_KERNEL_FLAGS "" CACHE STRING "More options for the CPU's kernels, which crawl unoptimised")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# One search path serves the build and the install. CMake would pad a separate one for the build
# with empty entries, which make the loader search the current folder.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH $ORIGIN $ORIGIN/../lib)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

# Argument structs are filled by name, and what is left out keeps its default.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-fno-semantic-interposition>")
set(CMAKE_COMPILE_WARNING_AS_ERROR ${BACKSPOOL_WERROR})
# With these, an update rule vectorises, and gives the same bits wherever it runs.
set(exact_arithmetic -fno-math-errno -ffp-contract=off)

include(cmake/dependencies.cmake)

# The sources directly inside the given folders.
function(sources_in result)
  list(TRANSFORM ARGN APPEND "/*.cpp")
  file(GLOB files CONFIGURE_DEPENDS ${ARGN})
  set(${result} ${files} PARENT_SCOPE)
endfunction()

sources_in(cpu_sources framework/backends/cpu framework/backends/cpu/panels)
list(APPEND cpu_sources ${PROJECT_SOURCE_DIR}/framework/core/quantize.cpp)
sources_in(library_sources framework/* models models/* optimizers offload offload/*)
list(REMOVE_ITEM library_sources ${cpu_sources})
sources_in(cold_sources framework/chat/jinja runs runs/* runs/exporting/gguf)
add_library(backspool SHARED ${library_sources} ${cpu_sources} $<TARGET_OBJECTS:backspool_cold>)
add_library(backspool::backspool ALIAS backspool)
set_target_properties(backspool PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_include_directories(backspool PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR};${PROJECT_SOURCE_DIR}/include>")
target_compile_features(backspool PUBLIC cxx_std_20)
target_link_libraries(backspool PUBLIC fmt::fmt PRIVATE ${BACKSPOOL_DEPENDENCIES} ${CMAKE_DL_LIBS})
target_link_options(backspool PRIVATE LINKER:-Bsymbolic-functions)  # Kernels call each other directly.
set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS "${exact_arithmetic};${BACKSPOOL_KERNEL_FLAGS}"
                            SKIP_UNITY_BUILD_INCLUSION ON)

# Little time is spent in this part of the library, and it compiles faster with less optimisation.
add_library(backspool_cold OBJECT ${cold_sources})
target_include_directories(backspool_cold PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(backspool_cold PRIVATE fmt::fmt ${BACKSPOOL_DEPENDENCIES})
target_compile_options(backspool_cold PRIVATE $<$<CONFIG:Release>:-O1>)
# ccache leaves alone what has a precompiled header. Its "sloppiness" would change that, but GCC
# can crash on a header that the cache kept from another checkout.
set(common_headers algorithm array charconv cmath deque filesystem functional map memory mutex optional set span
                   stop_token string vector fmt/format.h fmt/ranges.h)
list(TRANSFORM common_headers REPLACE ".+" "<\\0>")
target_precompile_headers(backspool_cold PRIVATE ${common_headers})

# A unity build compiles each folder as one file. The lint joins all of a target.
set(BACKSPOOL_UNITY_MODE GROUP CACHE STRING "GROUP for a file to each folder, or BATCH for one in all")
set_target_properties(backspool backspool_cold PROPERTIES UNITY_BUILD_MODE ${BACKSPOOL_UNITY_MODE})
foreach(source ${library_sources} ${cold_sources})
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME folder)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()

include(cmake/server.cmake)

sources_in(cli_sources cli)
add_executable(backspool_cli ${cli_sources})
target_link_libraries(backspool_cli PRIVATE backspool backspool_server)
target_compile_definitions(backspool_cli PRIVATE BACKSPOOL_VERSION="${PROJECT_VERSION}")
set_target_properties(backspool_cli PROPERTIES OUTPUT_NAME backspool)

# The program with its plug-ins.
add_custom_target(program)
add_dependencies(program backspool_cli)
include(cmake/plugins.cmake)
foreach(part cuda grammar hip mpi parquet xrt bindings)
  include(cmake/${part}.cmake)
endforeach()
include(cmake/install.cmake)

if(BACKSPOOL_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(experiments/backprop)
  add_subdirectory(experiments/finetune)
  add_executable(attention_benchmark experiments/benchmarks/attention.cpp)
  target_link_libraries(attention_benchmark PRIVATE backspool)
endif()
