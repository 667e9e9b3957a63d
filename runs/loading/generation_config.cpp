#include "runs/loading/generation_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "framework/core/reporting.h"
#include "framework/io/json_writer.h"
#include "models/hugging_face.h"

namespace backspool {
namespace {

constexpr std::array kAppliedKeys = {"do_sample",     "temperature",    "top_k",
                                     "top_p",         "max_new_tokens", "suppress_tokens",
                                     "bad_words_ids", "min_p",          "repetition_penalty",
                                     "stop_strings"};

/// Each with the value at which it does nothing. Null, false and empty do nothing either.
constexpr std::array<std::pair<const char*, double>, 27> kUnappliedKeys = {{
    {"encoder_repetition_penalty", 1},
    {"no_repeat_ngram_size", 0},
    {"encoder_no_repeat_ngram_size", 0},
    {"top_h", 0},
    {"typical_p", 1},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"sequence_bias", 0},
    {"begin_suppress_tokens", 0},
    {"forced_bos_token_id", -1},
    {"forced_eos_token_id", -1},
    {"force_words_ids", 0},
    {"constraints", 0},
    {"min_length", 0},
    {"min_new_tokens", 0},
    {"max_length", 20},
    {"max_time", 0},
    {"exponential_decay_length_penalty", 0},
    {"num_return_sequences", 1},
    {"num_beams", 1},
    {"num_beam_groups", 1},
    {"penalty_alpha", 0},
    {"dola_layers", 0},
    {"guidance_scale", 1},
    {"token_healing", 0},
    {"watermarking_config", 0},
    {"assistant_ensemble_weight", 0},
}};

bool has_effect(const Json& key, double neutral) {
  const auto value = nlohmann::json::parse(key.dump());
  return !value.empty() && value != false && value != neutral;
}

}  // namespace

GenerationConfig::GenerationConfig(const fs::path& folder, const Json& config)
    : has_file_(is_present(folder / kFile)) {
  keys_ = has_file_ ? Json::read(folder / kFile) : config;
}

int64_t GenerationConfig::top_k(int64_t fallback) const {
  return std::max<int64_t>(keys_["top_k"].integer(-1, INT32_MAX, fallback), 0);
}

std::vector<int32_t> GenerationConfig::banned_tokens(std::span<const int32_t> stops) const {
  std::vector<int32_t> ids = token_ids_in(keys_["suppress_tokens"]);
  for (const Json& word : keys_["bad_words_ids"].items()) {
    const std::vector<int32_t> own = token_ids_in(word);
    if (own.size() == 1 && std::ranges::count(stops, own[0]) == 0) ids.push_back(own[0]);
  }
  return ids;
}

std::vector<std::string> GenerationConfig::stop_strings() const {
  const Json listed = keys_["stop_strings"];
  std::vector<std::string> stops;
  for (const Json& stop : listed.is_string() ? std::vector{listed} : listed.items())
    stops.push_back(stop.string());
  return stops;
}

void GenerationConfig::note_unapplied(bool is_length_given) const {
  std::vector<std::string_view> names;
  for (const auto& [key, neutral] : kUnappliedKeys) {
    if (has_effect(keys_[key], neutral)) names.emplace_back(key);
  }
  if (is_length_given || keys_["max_new_tokens"]) std::erase(names, "max_length");
  if (std::ranges::any_of(keys_["bad_words_ids"].items(),
                          [](const Json& word) { return token_ids_in(word).size() > 1; })) {
    names.emplace_back("bad_words_ids of several tokens");
  }
  if (names.empty()) return;
  note_once(fmt::format("note: the model's {} {} not applied", fmt::join(names, ", "),
                        names.size() == 1 ? "is" : "are"));
}

void GenerationConfig::add_end(int32_t token) {
  std::vector<int32_t> stops = token_ids_in(keys_["eos_token_id"]);
  if (!keys_ || std::ranges::count(stops, token) > 0) return;
  has_new_end_ = true;
  if (stops.empty()) return;  // `text` then takes those of config.json.
  stops.push_back(token);
  nlohmann::json keys = nlohmann::json::parse(keys_.dump());
  keys["eos_token_id"] = stops;
  keys_ = Json::of(std::move(keys), keys_.place());
}

std::string GenerationConfig::text(int32_t eos, const std::vector<int32_t>& ends) const {
  nlohmann::json kept = nlohmann::json::object();
  for (const auto& [key, value] : keys_.members()) {
    const bool is_of_sampling =
        std::ranges::count(kAppliedKeys, key) > 0 ||
        std::ranges::count(kUnappliedKeys, key, &std::pair<const char*, double>::first) > 0;
    if (has_file_ || is_of_sampling) kept[std::string(key)] = nlohmann::json::parse(value.dump());
  }
  if (!has_file_ && !has_new_end_ && kept.empty()) return "";
  std::vector<int32_t> stops = token_ids_in(keys_["eos_token_id"]);
  if (!has_file_ || stops.empty()) {
    if (!ends.empty()) kept["eos_token_id"] = ends;
  } else if (eos >= 0 && std::ranges::count(stops, eos) == 0) {
    stops.push_back(eos);
    kept["eos_token_id"] = stops;
  }
  return kept.dump(2) + "\n";
}

}  // namespace backspool
