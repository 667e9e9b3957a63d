include(CMakePackageConfigHelpers)

install(TARGETS backspool_cli DESTINATION bin COMPONENT program)
install(TARGETS backspool EXPORT backspool LIBRARY DESTINATION lib COMPONENT program NAMELINK_COMPONENT Unspecified
        INCLUDES DESTINATION include include/backspool)
install(DIRECTORY configs DESTINATION share/backspool COMPONENT program)
# The library finds them by name, in a build folder too.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/backspool)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/configs ${PROJECT_BINARY_DIR}/share/backspool/configs SYMBOLIC)
install(DIRECTORY docs DESTINATION share/doc/backspool)
install(FILES README.md DESTINATION share/doc/backspool)

# backspool.h and what it includes. These stay compatible; the other headers may change.
install(FILES include/backspool.h DESTINATION include)
foreach(header
    framework/core/arena framework/core/device framework/core/dtype framework/core/error
    framework/core/layer_kinds framework/core/observer
    framework/core/portable framework/core/range framework/core/shape
    framework/core/tensor framework/core/update_rules
    framework/autograd/grad framework/autograd/recompute framework/autograd/tape
    framework/ops/ops framework/backends/devices framework/distributed/mesh framework/distributed/ops
    framework/nn/layers framework/nn/module framework/nn/parameter framework/nn/parameter_store
    framework/engine/feeder framework/engine/optimizer framework/nn/weight_array
    optimizers/device_optimizer optimizers/schedule optimizers/spans
    runs/evaluate runs/export runs/model runs/settings runs/sweep runs/train)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header}.h DESTINATION include/backspool/${folder})
endforeach()

set(package ${PROJECT_BINARY_DIR}/backspool-config)
file(CONFIGURE OUTPUT ${package}.cmake @ONLY CONTENT [[
include(CMakeFindDependencyMacro)
find_dependency(fmt)
include(${CMAKE_CURRENT_LIST_DIR}/backspool-targets.cmake)
]])
write_basic_package_version_file(${package}-version.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT backspool FILE backspool-targets.cmake NAMESPACE backspool:: DESTINATION lib/cmake/backspool)
install(FILES ${package}.cmake ${package}-version.cmake DESTINATION lib/cmake/backspool)

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_CONTACT "The Backspool project")
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/debian_depends.cmake)
set(CPACK_BACKSPOOL_BINARIES ${PROJECT_BINARY_DIR})
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libfmt-dev, openmpi-bin, libxrt1, libamdhip64-5")
include(CPack)
