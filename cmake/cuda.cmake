# The CUDA back end, a plug-in that the program loads at run time.
if(NOT BACKSPOOL_CUDA)
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(NVCC nvcc PATHS $ENV{CUDA_HOME}/bin /usr/local/cuda/bin)
  if(NVCC)
    set(CMAKE_CUDA_COMPILER ${NVCC})
  endif()
endif()
set(why_not "")
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(why_not "nvcc was not found")
else()
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} --version OUTPUT_VARIABLE banner)
  if(NOT banner MATCHES "release ([0-9.]+)" OR CMAKE_MATCH_1 VERSION_LESS 12.5)
    set(why_not "it needs nvcc 12.5 or later")
  endif()
endif()
if(why_not AND BACKSPOOL_CUDA STREQUAL AUTO)
  message(STATUS "No CUDA back end: ${why_not}")
  return()
elseif(why_not)
  message(FATAL_ERROR "BACKSPOOL_CUDA is ON, but ${why_not}")
endif()

# Ampere's code also runs on Ada, and later cards compile its PTX. Hopper has its own instructions.
set(CMAKE_CUDA_ARCHITECTURES 80)
set(BACKSPOOL_CUDA_CODE "arch=compute_80,code=[sm_80,compute_80];arch=compute_90a,code=sm_90a"
    CACHE STRING "nvcc's -gencode arguments")
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20) # CMake learnt this in 3.25.2.
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS framework/backends/gpu/*.cu
     framework/backends/gpu/*.cpp)
add_library(backspool_cuda MODULE ${cuda_sources})
target_link_libraries(backspool_cuda PRIVATE backspool_core CUDA::cudart_static CUDA::cublasLt)
list(TRANSFORM BACKSPOOL_CUDA_CODE PREPEND "-gencode=" OUTPUT_VARIABLE gencode)
target_compile_options(backspool_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-Wall;${gencode}>")
set_target_properties(backspool_cuda PROPERTIES UNITY_BUILD OFF CUDA_STANDARD 20 CUDA_ARCHITECTURES OFF CXX_VISIBILITY_PRESET hidden
                      CUDA_VISIBILITY_PRESET hidden INSTALL_RPATH_USE_LINK_PATH ON)
set_source_files_properties(framework/backends/gpu/update.cu PROPERTIES COMPILE_OPTIONS -fmad=false)
list(APPEND plugins backspool_cuda)
