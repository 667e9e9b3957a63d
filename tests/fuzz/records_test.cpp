#include "framework/data/records.h"

#include <gmock/gmock.h>

#include "framework/core/error.h"
#include "framework/core/plugins.h"

namespace backspool {
namespace {

using testing::ElementsAre;

/// "place=value" of one field in each record of a seed, without the seed's name.
std::vector<std::string> field_in(const std::string& seed, const std::string& field) {
  const std::string file = "tests/fuzz/seeds/" + seed;
  std::vector<std::string> found;
  const auto take = [&](const Json& record) {
    found.push_back(replaced(record.place(), file, "") + "=" + record[field].dump());
    return true;
  };
  for_each_record(DataFile::named(file), take, {field});
  return found;
}

TEST(Records, GiveAnyFieldWithItsLine) {
  EXPECT_THAT(field_in("jsonl/plain.jsonl", "id"), ElementsAre(":1=1", ":2=2", ":3=3"));
  EXPECT_THAT(field_in("json/list.json", "id"),
              ElementsAre(":1=1", ":1, record 2=2", ":1, record 3=3"));
}

TEST(Records, OfParquetKeepTheirListsAndObjects) {
  try {
    find_plugin("parquet");
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
  EXPECT_THAT(field_in("parquet/groups.parquet", "id"),
              ElementsAre(", row 1=1", ", row 2=2", ", row 3=3"));
  EXPECT_THAT(field_in("parquet/plain.parquet", "messages"),
              ElementsAre(R"(, row 1=[{"content":"Hi","role":"user"},{"role":"assistant"}])",
                          ", row 2=[]", ", row 3=null"));
}

}  // namespace
}  // namespace backspool
