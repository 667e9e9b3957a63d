# The .deb depends on what the program and its library need. CPack's own scan would add what the
# plug-ins need, and those are optional.
if(NOT CPACK_GENERATOR STREQUAL DEB)
  return()
endif()
set(scratch ${CPACK_BACKSPOOL_BINARIES}/shlibdeps)
file(WRITE ${scratch}/debian/control "")
execute_process(
  COMMAND dpkg-shlibdeps -O --ignore-missing-info ../backspool ../libbackspool.so -l..
  WORKING_DIRECTORY ${scratch} OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET
  COMMAND_ERROR_IS_FATAL ANY)
string(REPLACE "shlibs:Depends=" "" CPACK_DEBIAN_PACKAGE_DEPENDS "${found}")
