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

# docs/library.md says what in these is stable.
install(FILES include/backspool.h DESTINATION include)
install(DIRECTORY framework optimizers runs DESTINATION include/backspool FILES_MATCHING PATTERN *.h)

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
