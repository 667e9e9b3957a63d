# XGrammar has a folder of its own so that none of the project's flags reach it. Every preset then
# compiles it alike, optimised and without sanitizers, and ccache does so only once.
string(TOUPPER ${CMAKE_BUILD_TYPE} config)
set(CMAKE_CXX_FLAGS_${config} "-O2 -DNDEBUG")
set_directory_properties(PROPERTIES COMPILE_OPTIONS "-w;-ffunction-sections" COMPILE_DEFINITIONS "")

# It is compiled as one file.
file(GLOB includes RELATIVE ${xgrammar} ${xgrammar}/cpp/*.cc ${xgrammar}/cpp/support/*.cc)
list(FILTER includes EXCLUDE REGEX "json_schema_converter|lark_converter|structural_tag")
list(TRANSFORM includes REPLACE ".+" "#include <\\0>\n")
string(JOIN "" includes ${includes})
file(CONFIGURE OUTPUT engine.cc CONTENT "${includes}#include <no_converters.inc>\n")

add_library(xgrammar STATIC ${CMAKE_CURRENT_BINARY_DIR}/engine.cc)
target_include_directories(xgrammar SYSTEM PRIVATE . ${xgrammar} ${xgrammar}/3rdparty/picojson
                           PUBLIC ${xgrammar}/include ${xgrammar}/3rdparty/dlpack/include)
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_LOG_CUSTOMIZE=1)
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden UNITY_BUILD OFF
                      COMPILE_WARNING_AS_ERROR OFF EXPORT_COMPILE_COMMANDS OFF)
