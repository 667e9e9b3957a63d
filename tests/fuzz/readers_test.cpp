#include "tests/fuzz/readers.h"

#include <gtest/gtest.h>

#include <random>

#include "framework/core/error.h"
#include "framework/data/records.h"

namespace backspool {
namespace {

std::string mutated(std::string bytes, std::mt19937& random) {
  const size_t at = random() % bytes.size(), count = 1 + random() % 12;
  switch (random() % 4) {
    case 0:
      return bytes.erase(at, count);
    case 1:
      return bytes.insert(at, bytes.substr(random() % bytes.size(), count));
    case 2:
      return bytes.substr(0, at);
    default:
      bytes[at] = static_cast<char>(random());
      return bytes;
  }
}

/// Some formats need a library that a build may lack.
bool is_left_out(std::string_view reader) try {
  if (reader != "csv" && reader != "tsv" && reader != "parquet") return false;
  const fs::path seed = fmt::format("tests/fuzz/seeds/{0}/plain.{0}", reader);
  for_each_record(DataFile::named(seed), [](const Json&) { return false; });
  return false;
} catch (const InputError& error) {
  return std::string_view(error.what()).find("this build has no") != std::string_view::npos;
}

class Readers : public testing::TestWithParam<const char*> {};

TEST_P(Readers, AcceptOrRefuseWhateverTheDamage) {
  if (is_left_out(GetParam())) GTEST_SKIP() << "this build cannot read the format";
  int refused = 0;
  for (const fs::path& seed : fs::directory_iterator(fs::path("tests/fuzz/seeds") / GetParam())) {
    SCOPED_TRACE(seed.string());
    const std::string bytes = read_file(seed);
    EXPECT_EQ(is_accepted(GetParam(), bytes), !seed.filename().string().starts_with("bad"));
    std::mt19937 random(checksum(bytes));
    for (int i = 0; i < 100; ++i)
      refused += is_accepted(GetParam(), mutated(bytes, random)) ? 0 : 1;
  }
  EXPECT_GT(refused, 0);
}

INSTANTIATE_TEST_SUITE_P(, Readers, testing::ValuesIn(kReaders),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace backspool
