find_package(OpenMP REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(fmt REQUIRED)
find_package(CURL REQUIRED)
find_package(nlohmann_json REQUIRED)
pkg_check_modules(Libraries REQUIRED IMPORTED_TARGET libhwy libpcre2-8 libutf8proc libxxhash yaml-cpp)

set(BACKSPOOL_DEPENDENCIES OpenMP::OpenMP_CXX CURL::libcurl nlohmann_json::nlohmann_json
                           PkgConfig::Libraries)
