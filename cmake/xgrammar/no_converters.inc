// Backspool gives XGrammar only EBNF. These stand in for its converters of other formats, which
// are half of its source and of its time to compile.
#include <cpp/json_schema_converter.h>
#include <cpp/lark_converter.h>
#include <cpp/structural_tag.h>

namespace xgrammar {

Grammar JSONSchemaToGrammar(const std::string&, bool, std::optional<int>,
                            std::optional<std::pair<std::string, std::string>>, bool,
                            std::optional<int>, bool, JSONFormat, std::vector<std::string>) {
  throw std::logic_error("XGrammar was built without its converter of JSON Schema");
}

Grammar LarkToGrammar(const std::string&, const std::optional<TokenizerInfo>&,
                      const std::vector<NamedGrammar>&) {
  throw std::logic_error("XGrammar was built without its converter of Lark");
}

Result<Grammar, StructuralTagError> StructuralTagToGrammar(const std::string&,
                                                           const std::optional<TokenizerInfo>&) {
  throw std::logic_error("XGrammar was built without its converter of structural tags");
}

}  // namespace xgrammar
