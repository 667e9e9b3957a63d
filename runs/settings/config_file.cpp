#include "runs/settings/config_file.h"

#include <dlfcn.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <set>
#include <sstream>
#include <utility>

#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/io/download.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

/// With these limits, and no list inside a list, aliases cannot expand a file by much.
constexpr size_t kLargestConfig = 1 << 20, kLargestExpansion = 16 << 20;
constexpr int kMostBases = 16;

void override_with(Settings& settings, Setting setting) {
  const auto earlier = std::ranges::find(settings, setting.key, &Setting::key);
  if (earlier == settings.end()) return settings.push_back(std::move(setting));
  *earlier = std::move(setting);
}

/// yaml-cpp's LoadAll never returns from a stray comma, where it finds one empty document after
/// another. This reads a text once beforehand, and throws there.
class ProgressCheck final : public YAML::EventHandler {
 public:
  explicit ProgressCheck(const std::string& text) {
    std::istringstream stream(text);
    for (YAML::Parser parser(stream); parser.HandleNextDocument(*this);) {
    }
  }

 private:
  using Mark = YAML::Mark;
  using Anchor = YAML::anchor_t;
  using Style = YAML::EmitterStyle::value;

  void OnDocumentStart(const Mark& mark) override {
    if (std::exchange(start_, mark.pos) == mark.pos)
      throw YAML::ParserException(mark, "a stray character");
  }
  void OnDocumentEnd() override {}
  void OnNull(const Mark& /*mark*/, Anchor /*anchor*/) override {}
  void OnAlias(const Mark& /*mark*/, Anchor /*anchor*/) override {}
  void OnScalar(const Mark& /*mark*/, const std::string& /*tag*/, Anchor /*anchor*/,
                const std::string& /*value*/) override {}
  void OnSequenceStart(const Mark& /*mark*/, const std::string& /*tag*/, Anchor /*anchor*/,
                       Style /*style*/) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const Mark& /*mark*/, const std::string& /*tag*/, Anchor /*anchor*/,
                  Style /*style*/) override {}
  void OnMapEnd() override {}

  int start_ = -1;
};

/// The installed config of that name, if there is one and `own` is no file; otherwise `own`.
fs::path installed_config(const fs::path& name, const fs::path& own) {
  std::error_code unusable;
  if (name.has_parent_path() || (fs::exists(own, unusable) && !fs::is_directory(own, unusable)))
    return own;
  Dl_info library{};
  dladdr(reinterpret_cast<const void*>(&to_yaml), &library);
  static const fs::path kFolder = fs::canonical(library.dli_fname).parent_path();
  // A build folder is its own prefix.
  for (const fs::path& prefix : {kFolder, kFolder.parent_path()}) {
    fs::path file = prefix / "share/backspool/configs" / name;
    if (file.extension() != ".yaml") file += ".yaml";
    if (fs::exists(file, unusable)) return file;
  }
  return own;
}

class Parser {
 public:
  Parser(fs::path file, int depth) : file_(std::move(file)), depth_(depth) {}

  ConfigFile parse(const std::string& text) {
    std::vector<YAML::Node> documents;
    try {
      const ProgressCheck check(text);
      documents = YAML::LoadAll(text);
    } catch (const YAML::Exception& error) {
      refuse("{}:{}: this is not valid YAML: {}", file_.string(), error.mark.line + 1,
             excerpt(repaired(error.msg)));
    }
    std::erase_if(documents, [](const YAML::Node& node) { return node.IsNull(); });
    if (documents.empty()) return {};
    if (documents.size() > 1) refuse("{}a config is one YAML document", place_of(documents[1]));
    ConfigFile config;
    const auto entries = entries_of(documents[0]);
    for (const auto& [setting, value] : entries) {
      if (setting.key == "base") config = read_base(with_values(setting, value));
    }
    for (const auto& [setting, value] : entries) {
      if (setting.key == "sweep" || setting.key == "sample") {
        for (const auto& [inner, items] : entries_of(value))
          override_with(config.sections[setting.key], with_values(inner, items));
      } else if (setting.key != "base") {
        config.settings.push_back(with_values(setting, value));
      }
    }
    return config;
  }

  ConfigFile read() {
    if (file_.extension() == ".py") {
      refuse(
          "{} is a nanoGPT Python config; write each `key = value` as `key: value` in a .yaml file",
          file_.string());
    }
    TextReader reader(file_);
    const std::string text = reader.next();
    if (text.size() > kLargestConfig)
      refuse("{} is larger than 1 MiB, the limit for a config", file_.string());
    return parse(text);
  }

 private:
  std::string place_of(const YAML::Node& node) const {
    return fmt::format("{}:{}: ", file_.string(), node.Mark().line + 1);
  }

  std::vector<std::pair<Setting, YAML::Node>> entries_of(const YAML::Node& map) const {
    if (!map.IsMap() && !map.IsNull()) refuse("{}expected lines of `key: value`", place_of(map));
    std::vector<std::pair<Setting, YAML::Node>> entries;
    std::set<std::string> seen;
    for (const auto& entry : map) {
      const Setting setting{
          canonical_key(entry.first.Scalar().substr(0, 200)), {}, place_of(entry.first)};
      if (!seen.insert(setting.key).second)
        refuse("{}{} is repeated; keep one", setting.place, excerpt(setting.key));
      if (seen.size() > 1000) refuse("{}a config may have at most 1000 keys", setting.place);
      entries.emplace_back(setting, entry.second);
    }
    return entries;
  }

  Setting with_values(Setting setting, const YAML::Node& value) {
    const auto take = [&](const YAML::Node& item) {
      if (!item.IsScalar())
        refuse("{}{} must be a plain value or a list of them; write an inner list as \"a,b\"",
               setting.place, excerpt(setting.key));
      expanded_ += item.Scalar().size() + sizeof(std::string);
      if (expanded_ > kLargestExpansion)
        refuse("{}aliases expand the config past the limit of 16 MiB", setting.place);
      setting.values.push_back(item.Scalar());
    };
    if (value.IsSequence()) {
      for (const YAML::Node& item : value) take(item);
    } else if (!value.IsNull()) {
      take(value);
    }
    return setting;
  }

  ConfigFile read_base(const Setting& base) const {
    if (base.values.size() != 1) refuse("{}base must name one file", base.place);
    if (depth_ == kMostBases)
      refuse("{}base leads in a circle, or more than {} files deep", base.place, kMostBases);
    const fs::path name = expand_home(base.values[0]), beside = file_.parent_path() / name;
    return Parser(installed_config(name, beside), depth_ + 1).read();
  }

  fs::path file_;
  int depth_;
  size_t expanded_ = 0;
};

}  // namespace

fs::path find_config(const fs::path& file) { return installed_config(file, file); }

ConfigFile read_config_file(const fs::path& file) { return Parser(find_config(file), 0).read(); }

ConfigFile parse_config(const std::string& text, const fs::path& file) {
  return Parser(file, 0).parse(text);
}

std::vector<std::string> split_list(const std::string& text) {
  if (text.starts_with('[') && text.ends_with(']'))
    return parse_config("list: " + text, "the command line").settings.at(0).values;
  std::vector<std::string> items;
  for (size_t start = 0, end = 0; start <= text.size(); start = end + 1) {
    end = std::min(text.find(',', start), text.size());
    items.emplace_back(trimmed(std::string_view(text).substr(start, end - start)));
  }
  return items;
}

std::vector<std::string> anchored(const std::vector<std::string>& names) {
  std::vector<std::string> result;
  for (const std::string& name : names) {
    std::error_code unusable;  // A list may be longer than any path.
    const bool is_one = is_url(name) || fs::exists(expand_home(name), unusable);
    for (const std::string& item : is_one ? std::vector{name} : split_list(name)) {
      if (!item.empty())
        result.push_back(is_url(item) ? item : fs::absolute(expand_home(item)).string());
    }
  }
  return result;
}

std::string to_yaml(const Settings& settings) {
  YAML::Emitter out;
  out << YAML::BeginMap;
  for (const auto& [key, values, place] : settings) {
    out << YAML::Key << key << YAML::Value;
    if (values.empty()) {
      out << YAML::Null;
    } else if (values.size() > 1) {
      out << YAML::Flow << values;
    } else {
      // YAML 1.1 readers take 1e-08 for a word, and 1.0e-08 for a number.
      const std::string& text = values[0];
      const bool is_bare =
          text.size() > 3 && std::isdigit(static_cast<unsigned char>(text[0])) != 0 &&
          text.substr(1, 2) == "e-" && text.find_first_not_of("0123456789", 3) == std::string::npos;
      out << (is_bare ? text.substr(0, 1) + ".0" + text.substr(1) : text);
    }
  }
  out << YAML::EndMap;
  return std::string(out.c_str()) + "\n";
}

}  // namespace backspool
