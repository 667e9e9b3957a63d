# CMake's own HIP language misses Debian's paths, so hipcc is called directly.
begin_part(HIP)
find_program(HIPCC hipcc PATHS $ENV{ROCM_PATH}/bin /opt/rocm/bin)
find_library(HIP_RUNTIME amdhip64 PATHS $ENV{ROCM_PATH}/lib /opt/rocm/lib)
if(NOT HIPCC OR NOT HIP_RUNTIME)
  give_up_part(HIP "hipcc or its runtime was not found")
endif()
set(BACKSPOOL_HIP_ARCH gfx90a CACHE STRING "An AMD architecture with gfx90a's MFMA instructions")
if(NOT HIP_COMPILES STREQUAL "${HIPCC} ${BACKSPOOL_HIP_ARCH}")
  set(trial ${PROJECT_BINARY_DIR}/CMakeFiles/trial.hip)
  file(WRITE ${trial} "#include <hip/hip_runtime.h>\n__global__ void nothing() {}\n")
  execute_process(COMMAND ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd ${HIPCC} -x hip -std=c++20
                          --offload-arch=${BACKSPOOL_HIP_ARCH} -c ${trial} -o ${trial}.o
                  RESULT_VARIABLE failed OUTPUT_VARIABLE said ERROR_VARIABLE said)
  if(failed)
    give_up_part(HIP "hipcc cannot compile for ${BACKSPOOL_HIP_ARCH} here:\n${said}")
  endif()
  set(HIP_COMPILES "${HIPCC} ${BACKSPOOL_HIP_ARCH}" CACHE INTERNAL "")
endif()

get_target_property(fmt_headers fmt::fmt INTERFACE_INCLUDE_DIRECTORIES)
set(hip_objects)
foreach(source ${gpu_sources})
  cmake_path(GET source STEM name)
  set(object ${PROJECT_BINARY_DIR}/hip/${name}.o)
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd ${HIPCC} -x hip -std=c++20 -O2 -fPIC
            --offload-arch=${BACKSPOOL_HIP_ARCH} -DBACKSPOOL_HIP_ARCH=${BACKSPOOL_HIP_ARCH}
            -Wall -Wno-unused-result -Wno-pass-failed $<$<BOOL:${BACKSPOOL_WERROR}>:-Werror>
            $<$<STREQUAL:${name},update>:-ffp-contract=off>
            -I${PROJECT_SOURCE_DIR} -idirafter ${fmt_headers} -MD -MF ${object}.d -c ${source} -o ${object}
    DEPENDS ${source}
    DEPFILE ${object}.d
    COMMENT "Building HIP object ${name}.o"
    COMMAND_EXPAND_LISTS)
  list(APPEND hip_objects ${object})
endforeach()
add_plugin(hip ${hip_objects})
set_target_properties(backspool_hip PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(backspool_hip PRIVATE ${HIP_RUNTIME})
