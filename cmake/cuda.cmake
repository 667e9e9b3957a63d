begin_part(CUDA)
# enable_language stops at a compiler that it cannot use, so the toolkit's version is asked first.
if(NOT CMAKE_CUDA_COMPILER AND DEFINED ENV{CUDACXX})
  get_filename_component(nvcc $ENV{CUDACXX} PROGRAM PROGRAM_ARGS ignored)
else()
  find_program(nvcc NAMES ${CMAKE_CUDA_COMPILER} nvcc PATHS $ENV{CUDA_HOME}/bin /usr/local/cuda/bin NO_CACHE)
endif()
if(NOT nvcc)
  give_up_part(CUDA "nvcc was not found")
endif()
if(NOT nvcc STREQUAL CUDAToolkit_NVCC_EXECUTABLE)
  unset(CUDAToolkit_BIN_DIR CACHE)
  set(CUDAToolkit_NVCC_EXECUTABLE ${nvcc} CACHE FILEPATH "The nvcc whose toolkit is used" FORCE)
endif()
find_package(CUDAToolkit 12.5 QUIET)
if(NOT CUDAToolkit_FOUND)
  give_up_part(CUDA "it needs nvcc 12.5 or later")
endif()
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${nvcc})
endif()

# Ampere's code also runs on Ada, and later cards compile its PTX. Hopper has its own instructions.
set(CMAKE_CUDA_ARCHITECTURES 80)
set(BACKSPOOL_CUDA_CODE "arch=compute_80,code=[sm_80,compute_80];arch=compute_90a,code=sm_90a"
    CACHE STRING "nvcc's -gencode arguments")
enable_language(CUDA)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20) # CMake learnt this in 3.25.2.
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")

function(compile_as_cuda target)
  list(TRANSFORM ARGN PREPEND "-gencode=")
  target_link_libraries(${target} PRIVATE backspool CUDA::cudart_static)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-Wall;${ARGN}>")
  set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 CUDA_ARCHITECTURES OFF UNITY_BUILD OFF)
endfunction()
set_source_files_properties(framework/backends/gpu/update.cu PROPERTIES COMPILE_OPTIONS -fmad=false)

file(GLOB nvidia_sources CONFIGURE_DEPENDS framework/backends/gpu/cuda/*.cu framework/backends/gpu/cuda/*.cpp)
add_plugin(cuda ${gpu_sources} ${nvidia_sources})
compile_as_cuda(backspool_cuda ${BACKSPOOL_CUDA_CODE})
target_compile_definitions(backspool_cuda PRIVATE BACKSPOOL_NVIDIA_KERNELS)
target_link_libraries(backspool_cuda PRIVATE CUDA::cublasLt)

# On request, and only for tests: the portable kernels as AMD's 64 lanes would run them.
add_library(lanes64 MODULE EXCLUDE_FROM_ALL ${gpu_sources})
compile_as_cuda(lanes64 arch=compute_80,code=compute_80)
target_link_libraries(lanes64 PRIVATE plugin_stamp)
target_compile_definitions(lanes64 PRIVATE BACKSPOOL_EMULATE_64_LANES)
set_target_properties(lanes64 PROPERTIES OUTPUT_NAME backspool_cuda EXPORT_COMPILE_COMMANDS OFF
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lanes64)

find_path(NCCL_HEADERS nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} $ENV{NCCL_HOME}/include)
find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR} ${CUDAToolkit_LIBRARY_ROOT}/lib $ENV{NCCL_HOME}/lib)
if(NCCL_HEADERS AND NCCL_LIBRARY)
  add_plugin(nccl framework/distributed/nccl/plugin.cpp)
  target_include_directories(backspool_nccl SYSTEM PRIVATE ${NCCL_HEADERS})
  target_link_libraries(backspool_nccl PRIVATE ${NCCL_LIBRARY} CUDA::cudart_static)
else()
  message(STATUS "No NCCL plug-in: NCCL was not found")
endif()
