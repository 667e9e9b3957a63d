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
if(NOT CUDAToolkit_FOUND OR NOT TARGET CUDA::cublasLt OR NOT TARGET CUDA::cudart_static)
  give_up_part(CUDA "it needs nvcc 12.5 or later, with its runtime and cuBLAS")
endif()
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${nvcc})
endif()

# Ampere's code also runs on Ada. Blackwell's is assembled from the same PTX, which spares a pass of
# the compiler, and later cards assemble that PTX as they load it. Hopper has its own instructions.
set(CMAKE_CUDA_ARCHITECTURES 80)
set(from_ampere sm_80,compute_80)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  string(APPEND from_ampere ,sm_100,sm_120)
endif()
set(BACKSPOOL_CUDA_CODE "" CACHE STRING "nvcc's -gencode arguments; empty for every card that nvcc knows")
if(NOT BACKSPOOL_CUDA_CODE)
  set(BACKSPOOL_CUDA_CODE "arch=compute_80,code=[${from_ampere}];arch=compute_90a,code=sm_90a")
endif()
# An nvcc that refuses this machine's C++ compiler would stop enable_language too.
if(NOT EXISTS ${PROJECT_BINARY_DIR}/CMakeFiles/${CMAKE_VERSION}/CMakeCUDACompiler.cmake)
  set(trial ${PROJECT_BINARY_DIR}/CMakeFiles/trial.cu)
  file(WRITE ${trial} "#include <string>\n")
  separate_arguments(flags UNIX_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
  set(host $ENV{CUDAHOSTCXX} ${CMAKE_CUDA_HOST_COMPILER})
  list(TRANSFORM host PREPEND -ccbin=)
  execute_process(COMMAND ${nvcc} ${flags} ${host} -std=c++20 -ptx ${trial} -o ${trial}.ptx
                  RESULT_VARIABLE failed OUTPUT_VARIABLE said ERROR_VARIABLE said)
  if(failed)
    give_up_part(CUDA "nvcc cannot compile here:\n${said}")
  endif()
endif()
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
set(float8_source ${PROJECT_SOURCE_DIR}/framework/backends/gpu/cuda/float8.cu)
set(other_sources ${gpu_sources} ${nvidia_sources})
list(REMOVE_ITEM other_sources ${float8_source})
add_plugin(cuda ${other_sources})
compile_as_cuda(backspool_cuda ${BACKSPOOL_CUDA_CODE})
target_link_libraries(backspool_cuda PRIVATE CUDA::cublasLt float8_kernels)

# From Ampere's PTX, CUDA converts to FP8 in software, through double. Ampere itself has no FP8, so
# these kernels take Ada's PTX in its place, which has the instruction and costs no further pass.
list(TRANSFORM BACKSPOOL_CUDA_CODE REPLACE "_8[0-7]" _89 OUTPUT_VARIABLE float8_code)
list(REMOVE_DUPLICATES float8_code)
add_library(float8_kernels OBJECT ${float8_source})
compile_as_cuda(float8_kernels ${float8_code})
set_target_properties(float8_kernels PROPERTIES CUDA_VISIBILITY_PRESET hidden)

set_property(TARGET backspool_cuda float8_kernels APPEND PROPERTY COMPILE_DEFINITIONS BACKSPOOL_NVIDIA_KERNELS)
if(BACKSPOOL_WERROR)
  set_property(TARGET backspool_cuda float8_kernels PROPERTY CUDA_COMPILER_LAUNCHER
               ${CMAKE_CURRENT_LIST_DIR}/strict_nvcc.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
endif()

# On request, and only for tests: plug-ins in folders of their own, which any card compiles from PTX.
function(add_test_plugin name definition)
  add_library(${name} MODULE EXCLUDE_FROM_ALL ${ARGN})
  compile_as_cuda(${name} arch=compute_80,code=compute_80)
  target_link_libraries(${name} PRIVATE plugin_stamp)
  target_compile_definitions(${name} PRIVATE ${definition})
  set_target_properties(${name} PROPERTIES OUTPUT_NAME backspool_cuda EXPORT_COMPILE_COMMANDS OFF
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${name})
endfunction()
# The portable kernels as AMD's 64 lanes would run them, and Ampere's kernels.
add_test_plugin(lanes64 BACKSPOOL_EMULATE_64_LANES ${gpu_sources})
add_test_plugin(compute_80 BACKSPOOL_NVIDIA_KERNELS ${gpu_sources} ${nvidia_sources})
target_link_libraries(compute_80 PRIVATE CUDA::cublasLt)

find_path(NCCL_HEADERS nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} $ENV{NCCL_HOME}/include)
find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR} ${CUDAToolkit_LIBRARY_ROOT}/lib $ENV{NCCL_HOME}/lib)
if(NCCL_HEADERS AND NCCL_LIBRARY)
  is_usable(has_nccl CODE "#include <nccl.h>\nstatic_assert(ncclBfloat16 > 0 && ncclInProgress > 0);"
            FOLDERS ${NCCL_HEADERS} LIBRARIES CUDA::cudart_static)
endif()
if(has_nccl)
  add_plugin(nccl framework/distributed/nccl/plugin.cpp)
  target_include_directories(backspool_nccl SYSTEM PRIVATE ${NCCL_HEADERS})
  target_link_libraries(backspool_nccl PRIVATE ${NCCL_LIBRARY} CUDA::cudart_static)
else()
  message(STATUS "No NCCL plug-in: NCCL 2.14 or later was not found")
endif()
