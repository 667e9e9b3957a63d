#include "framework/tokenizer/splitter.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <utility>

#include "framework/io/text.h"
#include "framework/tokenizer/pattern.h"

namespace backspool {
namespace {

std::string in_normal_form(std::string_view text, int options) {
  if (std::ranges::all_of(text, [](char c) { return (c & 0x80) == 0; })) return std::string(text);
  std::string result;
  while (!text.empty()) {
    const size_t valid = valid_length(text);
    utf8proc_uint8_t* mapped = nullptr;
    const auto length = utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                     static_cast<utf8proc_ssize_t>(valid), &mapped,
                                     static_cast<utf8proc_option_t>(options));
    const std::unique_ptr<void, void (*)(void*)> owner(mapped, std::free);
    if (length < 0) throw std::bad_alloc();
    result.append(mapped, mapped + length).append(text.substr(valid, 1));
    text.remove_prefix(std::min(valid + 1, text.size()));
  }
  return result;
}

Pattern pattern_of(const Json& pattern) {
  return pattern["String"] ? Pattern(pattern["String"].string(), true)
                           : Pattern(pattern["Regex"].string());
}

enum class Behavior : uint8_t {
  isolated,
  removed,
  merged_with_previous,
  merged_with_next,
  contiguous
};

Behavior behavior_of(const Json& name) {
  uint8_t index = 0;
  for (const char* known :
       {"Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"}) {
    if (name.string() == known) return Behavior{index};
    ++index;
  }
  name.refuse_value("that is not supported");
}

/// A stage that cuts at a pattern's matches.
struct Divider {
  Pattern pattern;
  Behavior behavior = Behavior::isolated;
  bool is_inverted = false;

  bool joins(bool earlier_is_match, bool is_match) const {
    if (behavior == Behavior::contiguous) return earlier_is_match == is_match;
    if (behavior == Behavior::merged_with_previous) return !earlier_is_match && is_match;
    return behavior == Behavior::merged_with_next && earlier_is_match && !is_match;
  }

  void operator()(std::string_view text, Origin origin, const Splitter::Sink& sink) const {
    std::string_view held;
    bool held_is_match = false;
    const auto flush = [&] {
      if (held.empty() || (behavior == Behavior::removed && held_is_match)) return;
      sink(held, held.data() == text.data() ? origin : Origin::after_token);
    };
    pattern.split(text, [&](std::string_view piece, bool is_match) {
      is_match = is_match != is_inverted;
      if (!held.empty() && joins(held_is_match, is_match)) {
        held = {held.data(), held.size() + piece.size()};
      } else {
        flush();
        held = piece;
      }
      held_is_match = is_match;
    });
    flush();
  }
};

}  // namespace

std::vector<Json> stages_of(const Json& stage, std::string_view list_key) {
  constexpr size_t kMostStages = 16, kMostGrowth = 256;
  if (!stage) return {};
  std::vector<Json> all;
  if (stage["type"].string() != "Sequence") all = {stage};
  for (const Json& item : all.empty() ? stage[list_key].items() : std::vector<Json>()) {
    std::ranges::copy(stages_of(item, list_key), std::back_inserter(all));
    if (all.size() > kMostStages)
      stage[list_key].refuse_value(fmt::format("the limit is {} stages", kMostStages));
  }
  // Each stage could put its text in place of every byte that the one before it wrote.
  size_t growth = 1;
  for (const Json& part : all) {
    for (const char* key : {"content", "replacement", "prepend"}) {
      growth *= std::max<size_t>(part[key].string("").size(), 1);
      if (growth <= kMostGrowth) continue;
      part[key].refuse_value(
          fmt::format("stages may lengthen a text at most {} times", kMostGrowth));
    }
  }
  return all;
}

Normalizer::Normalizer(const Json& description) {
  for (const Json& stage : stages_of(description, "normalizers")) {
    const std::string type = stage["type"].string();
    if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
      const int options = UTF8PROC_STABLE |
                          (type.ends_with('C') ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                          (type.starts_with("NFK") ? UTF8PROC_COMPAT : 0);
      stages_.emplace_back(
          [options](std::string_view text, Origin) { return in_normal_form(text, options); });
    } else if (type == "Prepend") {
      stages_.emplace_back(
          [prefix = stage["prepend"].string()](std::string_view text, Origin origin) {
            return (origin == Origin::continued || text.empty() ? "" : prefix) + std::string(text);
          });
    } else if (type == "Replace") {
      stages_.emplace_back([pattern = pattern_of(stage["pattern"]),
                            content = stage["content"].string()](std::string_view text, Origin) {
        std::string result;
        pattern.split(text, [&](std::string_view piece, bool is_match) {
          result += is_match ? content : piece;
        });
        return result;
      });
    } else {
      stage["type"].refuse_value("that normaliser is not supported");
    }
  }
}

std::string Normalizer::operator()(std::string_view text, Origin origin) const {
  std::string result(text);
  for (const auto& stage : stages_) result = stage(result, origin);
  return result;
}

Splitter::Splitter(const Json& description) {
  for (const Json& stage : stages_of(description, "pretokenizers")) add_stage(stage);
}

void Splitter::add_stage(const Json& stage) {
  const std::string type = stage["type"].string();
  if (is_byte_level_) stage["type"].refuse_value("a stage after ByteLevel is not supported");
  if (type == "ByteLevel") {
    is_byte_level_ = true;
    if (stage["add_prefix_space"].boolean(true)) {
      stages_.emplace_back([](std::string_view text, Origin origin, const Sink& sink) {
        sink((origin == Origin::continued || text.starts_with(' ') ? "" : " ") + std::string(text),
             origin);
      });
    }
    if (stage["use_regex"].boolean(true)) stages_.emplace_back(Divider{Pattern(kGpt2Words)});
  } else if (type == "Split") {
    stages_.emplace_back(Divider{pattern_of(stage["pattern"]), behavior_of(stage["behavior"]),
                                 stage["invert"].boolean(false)});
  } else if (type == "Digits") {
    stages_.emplace_back(
        Divider{Pattern(stage["individual_digits"].boolean(false) ? "\\p{N}" : "\\p{N}+")});
  } else if (type == "Metaspace") {
    const std::string marker = stage["replacement"].string();
    const std::string scheme = stage["prepend_scheme"].string(
        stage["add_prefix_space"].boolean(true) ? "always" : "never");
    stages_.emplace_back([marker, scheme](std::string_view text, Origin origin, const Sink& sink) {
      const std::string marked = replaced(text, " ", marker);
      const bool prepends = scheme == "always" ? origin != Origin::continued
                                               : scheme == "first" && origin == Origin::start;
      sink(prepends && !marked.starts_with(marker) ? marker + marked : marked, origin);
    });
    if (stage["split"].boolean(true))
      stages_.emplace_back(Divider{Pattern(marker, true), Behavior::merged_with_next});
  } else {
    stage["type"].refuse_value("that pre-tokenizer is not supported");
  }
}

void Splitter::break_before_runs(const std::string& marker) {
  stages_.emplace_back([marker](std::string_view text, Origin origin, const Sink& sink) {
    while (!text.empty()) {
      size_t run = 0;
      while (text.substr(run).starts_with(marker)) run += marker.size();
      const std::string_view word = text.substr(0, text.find(marker, run));
      sink(word, origin);
      text.remove_prefix(word.size());
    }
  });
}

void Splitter::run(size_t first_stage, std::string_view text, Origin origin,
                   const Sink& sink) const {
  if (first_stage == stages_.size()) return sink(text, origin);
  if (first_stage + 1 == stages_.size()) return stages_.back()(text, origin, sink);
  stages_[first_stage](text, origin, [&](std::string_view piece, Origin place) {
    run(first_stage + 1, piece, place, sink);
  });
}

}  // namespace backspool
