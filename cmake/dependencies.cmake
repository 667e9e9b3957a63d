find_package(OpenMP REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(fmt REQUIRED)
find_package(CURL REQUIRED)
find_package(nlohmann_json REQUIRED)
pkg_check_modules(Libraries REQUIRED IMPORTED_TARGET libarchive libcrypto libhwy libpcre2-8 libutf8proc
                  libxxhash yaml-cpp zlib)

set(BACKSPOOL_DEPENDENCIES OpenMP::OpenMP_CXX CURL::libcurl nlohmann_json::nlohmann_json
                           PkgConfig::Libraries)

# conda-forge has no libcsv. A build without it gives the command that converts a CSV file.
find_library(CSV_LIBRARY csv)
if(CSV_LIBRARY)
  list(APPEND BACKSPOOL_DEPENDENCIES ${CSV_LIBRARY})
  set_source_files_properties(framework/data/table_records.cpp PROPERTIES
                              COMPILE_DEFINITIONS BACKSPOOL_HAS_LIBCSV)
else()
  message(STATUS "No CSV or TSV: libcsv was not found")
endif()
