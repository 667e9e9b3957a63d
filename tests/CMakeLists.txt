find_package(GTest REQUIRED)

sources_in(support_sources support)
add_library(test_support STATIC ${support_sources})
target_link_libraries(test_support PUBLIC backspool GTest::gmock GTest::gtest)
target_compile_options(test_support PRIVATE -O0)

# Each folder of *_test.cpp files is one program.
file(GLOB test_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*_test.cpp)
list(TRANSFORM test_files REPLACE "/.*" "" OUTPUT_VARIABLE suites)
list(REMOVE_DUPLICATES suites)

foreach(suite ${suites})
  sources_in(suite_sources ${suite})
  add_executable(${suite}_tests ${suite_sources})
  target_link_libraries(${suite}_tests PRIVATE test_support GTest::gtest_main)
  # Most tests take far longer to compile than to run. The op table's references are the exception.
  target_compile_options(${suite}_tests PRIVATE $<IF:$<STREQUAL:${suite},kernels>,-O1,-O0>)
  add_test(NAME ${suite} COMMAND ${suite}_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()
