# The server, which the program and the tests link. Of Boost it needs only headers.
find_path(BOOST_HEADERS boost/beast/http/parser.hpp REQUIRED)

# The chat page becomes a string, with its Markdown script inside.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS server/page.html server/markdown.js)
file(READ server/page.html page)
file(READ server/markdown.js markdown)
string(REPLACE "<script src=\"markdown.js\">" "<script>\n${markdown}" page "${page}")
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/server/page.html.inc CONTENT "R\"html(@page@)html\"\n" @ONLY)

sources_in(server_sources server)
add_library(backspool_server STATIC ${server_sources})
target_include_directories(backspool_server PRIVATE ${PROJECT_BINARY_DIR}/server)
target_include_directories(backspool_server SYSTEM PRIVATE ${BOOST_HEADERS})
target_link_libraries(backspool_server PUBLIC backspool nlohmann_json::nlohmann_json PRIVATE PkgConfig::Libraries)
# Boost compiles slowly, so it stays out of the others' way.
set_source_files_properties(server/http_server.cpp server/request_reader.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
