# XGrammar has a folder of its own so that none of the project's flags reach it. Every preset then
# compiles it alike, optimised and without sanitizers, and ccache does so only once.
string(TOUPPER ${CMAKE_BUILD_TYPE} config)
set(CMAKE_CXX_FLAGS_${config} "-O2 -DNDEBUG")
set_directory_properties(PROPERTIES COMPILE_OPTIONS "-w;-ffunction-sections" COMPILE_DEFINITIONS "")

# Near the end of a rule's max_chars, XGrammar tries every token that is too long, in case the rule
# may end within it. Such a mask takes 85 ms, and the whole batch waits. Trying only single bytes
# still allows every text, since they can spell any longer token.
file(READ ${xgrammar}/cpp/grammar_matcher.cc matcher)
string(REPLACE "tokens_to_check.push_back(index)" "if (vocab[index].second.size() == 1) tokens_to_check.push_back(index)"
       matcher "${matcher}")
file(CONFIGURE OUTPUT patched_matcher.cc CONTENT "@matcher@" @ONLY)

# A compilation can be stopped, on all of its threads. XGrammar's cache of whole grammars would keep
# that as the result, so only its cache of rules stays.
file(READ ${xgrammar}/cpp/grammar_compiler.cc compiler)
string(REPLACE "is_root_rule]() {" "is_root_rule, stop = own_stop]() { own_stop = stop;" compiler "${compiler}")
string(REPLACE "cache_enabled_(cache_enabled &&" "cache_enabled_(false &&" compiler "${compiler}")
# The threads must end before their mutex does.
set(pool "std::optional<ThreadPool> thread_pool;")
set(mutex "std::optional<std::mutex> adaptive_token_mask_cache_mutex;")
string(REPLACE "${pool}\n  ${mutex}" "${mutex} ${pool}" compiler "${compiler}")
file(CONFIGURE OUTPUT patched_compiler.cc CONTENT "@compiler@" @ONLY)

# It is compiled as one file.
file(GLOB includes RELATIVE ${xgrammar} ${xgrammar}/cpp/*.cc ${xgrammar}/cpp/support/*.cc)
list(FILTER includes EXCLUDE REGEX "json_schema_converter|lark_converter|structural_tag|grammar_matcher|grammar_compiler")
list(PREPEND includes stopping.inc)
list(APPEND includes patched_compiler.cc patched_matcher.cc no_converters.inc)
list(TRANSFORM includes REPLACE ".+" "#include <\\0>\n")
string(JOIN "" includes ${includes})
file(CONFIGURE OUTPUT engine.cc CONTENT "${includes}")

add_library(xgrammar STATIC ${CMAKE_CURRENT_BINARY_DIR}/engine.cc)
target_include_directories(xgrammar SYSTEM PRIVATE . ${CMAKE_CURRENT_BINARY_DIR} ${PROJECT_SOURCE_DIR}
                           ${xgrammar} ${xgrammar}/cpp ${xgrammar}/3rdparty/picojson
                           PUBLIC ${xgrammar}/include ${xgrammar}/3rdparty/dlpack/include)
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_LOG_CUSTOMIZE=1)
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden UNITY_BUILD OFF
                      COMPILE_WARNING_AS_ERROR OFF EXPORT_COMPILE_COMMANDS OFF)
