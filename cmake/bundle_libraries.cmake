# Run as a wheel is installed. It copies in what the library needs beyond the C and C++ runtimes.
# Each copy gets a name of its own, so that it never stands in for another package's OpenSSL or
# OpenMP. Arrow comes too. Any other plug-in's toolkit is still sought where the build found it.
find_program(patchelf patchelf REQUIRED)
set(root ${CMAKE_INSTALL_PREFIX})
file(GLOB ours ${root}/_core*.so ${root}/bin/* ${root}/lib/*.so* ${root}/lib/backspool/*.so)
file(GLOB parquet ${root}/lib/backspool/libbackspool_parquet.so)
file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${root}/lib/${library} ${parquet} RESOLVED_DEPENDENCIES_VAR needed
     PRE_EXCLUDE_REGEXES "^libbackspool" "^ld-" "^lib(c|m|dl|rt|pthread|resolv|util|gcc_s|stdc..)[.]so")

function(patch)
  execute_process(COMMAND ${patchelf} ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

set(copies)
set(renames)
foreach(path ${needed})
  cmake_path(GET path FILENAME name)
  set(copy ${root}/lib/backspool-${name})
  file(COPY_FILE ${path} ${copy})
  file(CHMOD ${copy} PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
  patch(--set-soname backspool-${name} ${copy})
  patch(--set-rpath $ORIGIN ${copy})
  list(APPEND copies ${copy})
  list(APPEND renames --replace-needed ${name} backspool-${name})
endforeach()
foreach(file ${ours} ${copies})
  patch(${renames} ${file})
endforeach()
