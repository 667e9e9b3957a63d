find_package(GTest REQUIRED)

# Each folder of *_test.cpp files is one program; tests/support is linked into all.
sources_in(support_sources support)
file(GLOB test_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*_test.cpp)
list(TRANSFORM test_files REPLACE "/.*" "" OUTPUT_VARIABLE suites)
list(REMOVE_DUPLICATES suites)

foreach(suite ${suites})
  sources_in(suite_sources ${suite})
  add_executable(${suite}_tests ${suite_sources} ${support_sources})
  target_link_libraries(${suite}_tests PRIVATE backspool GTest::gmock GTest::gtest_main)
  target_compile_options(${suite}_tests PRIVATE -O1)
  add_test(NAME ${suite} COMMAND ${suite}_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()
