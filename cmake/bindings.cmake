# The Python package, in python/ of the build folder. Its tests import it from there.
begin_part(BINDINGS)
if(NOT SKBUILD AND NOT "$ENV{BACKSPOOL_PYTHON}" STREQUAL "")
  set(Python_EXECUTABLE $ENV{BACKSPOOL_PYTHON})
endif()
find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  give_up_part(BINDINGS "Python 3.10 or later was not found, with its headers")
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind 3 QUIET CONFIG)
if(NOT nanobind_FOUND)
  give_up_part(BINDINGS "${Python_EXECUTABLE} has no nanobind 3")
endif()

set(package ${PROJECT_BINARY_DIR}/python/backspool)
sources_in(python_sources python)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${python_sources})
target_link_libraries(_core PRIVATE backspool)
target_compile_definitions(_core PRIVATE BACKSPOOL_VERSION="${PROJECT_VERSION}")
# Unlike a RUNPATH, an RPATH is followed by the interpreter's own. So a conda environment's libstdc++
# is the one loaded, which a later `import torch` may need.
target_link_options(_core PRIVATE LINKER:--disable-new-dtags)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN/lib)
set_target_properties(nanobind-static PROPERTIES EXPORT_COMPILE_COMMANDS OFF COMPILE_WARNING_AS_ERROR OFF UNITY_BUILD OFF)
add_dependencies(_core program)

# Links give it the wheel's layout.
file(GLOB python_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/python/backspool python/backspool/*.*)
file(MAKE_DIRECTORY ${package}/bin ${package}/lib)
foreach(name ${python_files})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python/backspool/${name} ${package}/${name} SYMBOLIC)
endforeach()
set(library libbackspool.so.${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
file(CREATE_LINK ../../../${library} ${package}/lib/${library} SYMBOLIC)
file(CREATE_LINK ../../../backspool ${package}/bin/backspool SYMBOLIC)

# A wheel has the component `program` and then this one, which no other install has.
set(wheel_only COMPONENT wheel EXCLUDE_FROM_ALL)
install(TARGETS _core DESTINATION . ${wheel_only})
install(CODE "set(library ${library})" ${wheel_only})
install(SCRIPT cmake/bundle_libraries.cmake ${wheel_only})
