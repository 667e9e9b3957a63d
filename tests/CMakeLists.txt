find_package(GTest REQUIRED)

sources_in(support_sources support)
add_library(test_support STATIC ${support_sources})
target_link_libraries(test_support PUBLIC backspool OpenMP::OpenMP_CXX GTest::gmock GTest::gtest)
target_compile_options(test_support PRIVATE -O0)

# Each folder of *_test.cpp files is one program.
file(GLOB test_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*_test.cpp)
list(TRANSFORM test_files REPLACE "/.*" "" OUTPUT_VARIABLE suites)
list(REMOVE_DUPLICATES suites)
if(NOT TARGET backspool_grammar)
  list(REMOVE_ITEM suites replies)
endif()

foreach(suite ${suites})
  sources_in(suite_sources ${suite})
  add_executable(${suite}_tests ${suite_sources})
  target_link_libraries(${suite}_tests PRIVATE test_support GTest::gtest_main)
  # Most tests take far longer to compile than to run. The op table's references are the exception.
  target_compile_options(${suite}_tests PRIVATE $<IF:$<STREQUAL:${suite},kernels>,-O1,-O0>)
  add_test(NAME ${suite} COMMAND ${suite}_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()
target_link_libraries(fuzz_tests PRIVATE backspool_server)

# A processor that lacks one of these takes the next.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(narrower avx512-bf16 avx512-vnni avx512 avx-vnni avx2)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(narrower neon)
endif()
foreach(simd ${narrower} none)
  add_test(NAME kernels/${simd} COMMAND kernels_tests --gtest_filter=Panels.*)
  set_tests_properties(kernels/${simd} PROPERTIES ENVIRONMENT BACKSPOOL_SIMD=${simd})
endforeach()

# NVIDIA's cards and NCCL, imitated on the CPU. The NCCL plug-in itself is the real one.
function(add_stand_in name source)
  add_library(stand_in_${name} MODULE ${source})
  target_include_directories(stand_in_${name} BEFORE PRIVATE stand_ins)
  target_link_libraries(stand_in_${name} PRIVATE backspool plugin_stamp ${ARGN})
  target_compile_options(stand_in_${name} PRIVATE -O0)
  set_target_properties(stand_in_${name} PROPERTIES OUTPUT_NAME backspool_${name} UNITY_BUILD OFF
                        EXPORT_COMPILE_COMMANDS OFF LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_ins)
endfunction()
add_stand_in(cuda stand_ins/cards.cpp)
if(TARGET backspool_mpi)
  add_stand_in(nccl ../framework/distributed/nccl/plugin.cpp MPI::MPI_CXX)
endif()

if(CMAKE_CXX_FLAGS_DEBUG MATCHES fuzzer)
  add_executable(fuzz fuzz/readers.cpp)
  target_link_libraries(fuzz PRIVATE test_support backspool_server -fsanitize=fuzzer)
endif()

# ctest lists what it skipped, but not why.
set(last_word)
if(NOT TARGET backspool_mpi OR NOT MPIEXEC_EXECUTABLE)
  set(last_word "echo No ranks were tested. For that, install libopenmpi-dev, or openmpi from conda-forge.")
endif()
file(WRITE ${PROJECT_BINARY_DIR}/CTestCustom.cmake "set(CTEST_CUSTOM_POST_TEST \"${last_word}\")\n")

# The commands are tested from Python. Tests that compare with transformers skip where it is missing.
function(has_pytest result python)
  execute_process(COMMAND ${python} -c "import pytest" RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()
set(python $ENV{BACKSPOOL_PYTHON})
if(NOT python)
  unset(python)
  find_program(python python3 VALIDATOR has_pytest NO_CACHE REQUIRED)
endif()
function(add_pytest name)
  add_test(NAME ${name} COMMAND ${python} -m pytest ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  # pytest exits with 5 when it has skipped every file.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT BACKSPOOL=$<TARGET_FILE:backspool_cli> SKIP_RETURN_CODE 5)
  # The long ones start first, so that none is left to run alone at the end.
  if(name MATCHES "^oracle/|test_(offload|ranks|resume|train)[.]")
    set_tests_properties(${name} PROPERTIES COST 100)
  endif()
endfunction()

# Importing PyTorch and transformers takes seconds, so the oracle's files are dealt to one process for
# each of ctest's two jobs. The others start at once, and as a file each they fill the gaps.
file(GLOB python_tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */test_*.py)
set(hand 1)
foreach(suite ${python_tests})
  if(suite MATCHES "^oracle/" AND NOT suite MATCHES test_docs)  # That one is long, and needs no PyTorch.
    list(APPEND oracle_${hand} tests/${suite})
    math(EXPR hand "3 - ${hand}")
  else()
    add_pytest(${suite} tests/${suite})
  endif()
endforeach()
add_pytest(oracle/1 ${oracle_1})
add_pytest(oracle/2 ${oracle_2})
