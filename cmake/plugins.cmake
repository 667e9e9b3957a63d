# Code that needs an optional toolkit is a plug-in, which the library loads at run time.

# Declares BACKSPOOL_<part>, and leaves the calling file if it is OFF.
macro(begin_part part)
  set(BACKSPOOL_${part} AUTO CACHE STRING "Build the ${part} plug-in: AUTO, ON or OFF")
  if(NOT BACKSPOOL_${part})
    return()
  endif()
endmacro()

# Leaves the calling file, or stops if the part was asked for.
macro(give_up_part part why)
  if(NOT BACKSPOOL_${part} STREQUAL AUTO)
    message(FATAL_ERROR "BACKSPOOL_${part} is ON, but ${why}")
  endif()
  message(STATUS "No ${part} plug-in: ${why}")
  return()
endmacro()

# Sets `result` to whether a program with these headers compiles and links. A toolkit that was found
# may still be too old, too new or half installed. Only a success is remembered.
function(is_usable result)
  cmake_parse_arguments(PARSE_ARGV 1 "" "" CODE "FOLDERS;LIBRARIES")
  string(SHA1 key "${ARGN}")
  if(NOT usable_${key})
    try_compile(usable_${key} SOURCE_FROM_CONTENT trial.cpp "${_CODE}\nint main() {}"
                CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${_FOLDERS}" LINK_LIBRARIES ${_LIBRARIES})
  endif()
  set(${result} ${usable_${key}} PARENT_SCOPE)
endfunction()

# A plug-in shares structs and classes with the library, so it loads only if both saw the same headers.
file(GLOB shared_headers CONFIGURE_DEPENDS framework/core/*.h framework/backends/*.h
     framework/distributed/transport.h offload/parts.h offload/fpga/cards.h
     framework/data/parquet/plugin.h framework/data/records.h
     framework/generation/constraint.h framework/grammar/xgrammar/plugin.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${shared_headers})
set(stamp)
foreach(header ${shared_headers})
  file(SHA1 ${header} digest)
  string(SHA1 stamp "${stamp}${digest}")
endforeach()
set_source_files_properties(framework/core/plugins.cpp cmake/plugin_stamp.cpp PROPERTIES
                            COMPILE_DEFINITIONS BACKSPOOL_PLUGIN_STAMP="backspool-${PROJECT_VERSION}-${stamp}")
add_library(plugin_stamp OBJECT cmake/plugin_stamp.cpp)
target_include_directories(plugin_stamp PRIVATE ${PROJECT_SOURCE_DIR})

function(add_plugin name)
  add_library(backspool_${name} MODULE ${ARGN})
  target_link_libraries(backspool_${name} PRIVATE backspool plugin_stamp)
  set_target_properties(backspool_${name} PROPERTIES UNITY_BUILD OFF CXX_VISIBILITY_PRESET hidden
                        CUDA_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN;$ORIGIN/..")
  add_dependencies(program backspool_${name})
  install(TARGETS backspool_${name} DESTINATION lib/backspool COMPONENT program)
endfunction()

# What CUDA and HIP share.
file(GLOB gpu_sources CONFIGURE_DEPENDS framework/backends/gpu/*.cu framework/backends/gpu/*.cpp)
