# Arrow comes from its own package, as on conda-forge, or else from within pyarrow's wheel.
begin_part(PARQUET)
find_package(Parquet 22 QUIET CONFIG)
if(NOT Parquet_FOUND)
  set(python $ENV{BACKSPOOL_PYTHON} python3)
  list(GET python 0 python)
  execute_process(
    COMMAND ${python} -c "import pyarrow as a; assert int(a.__version__.split('.')[0]) >= 22; print(*a.__path__)"
    OUTPUT_VARIABLE wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  file(GLOB arrow_libraries ${wheel}/libparquet.so.* ${wheel}/libarrow.so.*)
  if(NOT wheel OR NOT arrow_libraries)
    give_up_part(PARQUET "neither Arrow nor pyarrow was found, of version 22 or later")
  endif()
  add_library(Parquet::parquet_shared INTERFACE IMPORTED)
  target_include_directories(Parquet::parquet_shared INTERFACE ${wheel}/include)
  target_link_libraries(Parquet::parquet_shared INTERFACE ${arrow_libraries})
endif()
add_plugin(parquet framework/data/dataset/parquet/plugin.cpp)
target_link_libraries(backspool_parquet PRIVATE Parquet::parquet_shared nlohmann_json::nlohmann_json)
