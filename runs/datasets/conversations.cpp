#include "runs/datasets/conversations.h"

#include <algorithm>
#include <cmath>

#include "framework/core/random.h"
#include "framework/core/reporting.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

/// A long document becomes several examples, which predict each of its tokens once.
Examples in_pieces(const Examples& examples, int64_t length) {
  Examples pieces;
  for (const auto& example : examples) {
    if (!example->is_document || example->size() <= length + 1) {
      pieces.push_back(example);
      continue;
    }
    for (int64_t first = 0; first + 1 < example->size(); first += length)
      pieces.push_back(std::make_shared<Example>(example->slice({first, first + length + 1})));
  }
  return pieces;
}

/// On one line, and without the middle of a long run.
std::string shown_run(const Tokenizer& tokenizer, std::span<const int32_t> ids) {
  constexpr size_t kAtEachEnd = 60;
  if (ids.size() > 2 * kAtEachEnd)
    return shown_run(tokenizer, ids.first(kAtEachEnd)) + " … " +
           shown_run(tokenizer, ids.last(kAtEachEnd));
  std::string text;
  for (const int32_t id : ids) text += tokenizer.bytes_of(id);
  return replaced(replaced(repaired(text), "\n", "\\n"), "\r", "\\r");
}

std::string line_on(std::string_view name, const ExampleSplit& split, const PackedExamples& rows) {
  if (split.examples.empty()) return fmt::format("{}: nothing", name);
  int64_t tokens = 0, counted = 0;
  for (const auto& example : split.examples) {
    tokens += example->size();
    counted += example->counted();
  }
  return fmt::format("{}: {} with {} tokens, of which {} count, in {} {:.1f}% full", name,
                     format_count(std::ssize(split.examples), "example"), format_count(tokens),
                     format_count(counted), format_count(std::ssize(rows.rows), "row"),
                     100 * rows.fullness());
}

}  // namespace

std::string with_marks(const Example& example, const Tokenizer& tokenizer) {
  constexpr size_t kEnoughText = 3000;
  std::string text;
  int64_t end = 0;
  for (int64_t first = 0; first < example.size() && text.size() < kEnoughText; first = end) {
    while (end < example.size() && example.counts[end] == example.counts[first]) ++end;
    const std::string run =
        shown_run(tokenizer, std::span(example.ids).subspan(first, end - first));
    text += example.counts[first] ? "⟦" + run + "⟧" : run;
  }
  return end < example.size() ? text + " …" : text;
}

std::vector<int64_t> tails_of(const std::vector<int64_t>& sizes, double fraction) {
  // A tail is rounded up, but for the error in such as 0.1 x 30. It leaves something to train on.
  const auto tail_of = [&](int64_t size) {
    const auto tail =
        static_cast<int64_t>(std::ceil(fraction * static_cast<double>(size) * (1 - 1e-12)));
    return std::min(tail, std::max<int64_t>(size - 1, 0));
  };
  std::vector<int64_t> tails;
  int64_t pooled = 0;
  for (const int64_t size : sizes) {
    const bool is_small = fraction * static_cast<double>(size) < 1;
    tails.push_back(is_small ? tail_of(pooled + size) - tail_of(pooled) : tail_of(size));
    if (is_small) pooled += size;
  }
  return tails;
}

void ExampleSplit::add(const std::shared_ptr<const Example>& example, int64_t length) {
  const std::vector<int64_t>& ends = example->reply_ends;
  int64_t size = example->size();
  if (size > length + 1) {
    const auto past = std::ranges::upper_bound(ends, length + 1);
    size = ends.empty() ? length + 1 : past == ends.begin() ? 0 : *std::prev(past);
  }
  const auto kept =
      size < example->size() ? std::make_shared<Example>(example->slice({0, size})) : example;
  if (kept->counted() > 0) examples.push_back(kept);
  if (example->is_document) return;
  ++conversations;
  if (example->counted() == 0) {
    ++without_reply;
  } else if (kept->counted() < example->counted()) {
    ++cut;
    if (kept->counted() > 0) return;
    ++cut_to_nothing;
    length_for_all = std::max(length_for_all, (ends.empty() ? example->size() : ends[0]) - 1);
  }
}

TokenStream ExampleSplit::tokens(bool only_counted) const {
  std::vector<int32_t> ids;
  for (const auto& example : examples) {
    for (int64_t i = 0; i < example->size(); ++i) {
      if (!only_counted || example->counts[i]) ids.push_back(example->ids[i]);
    }
  }
  TokenStream stream;
  stream.append(ids);
  return stream;
}

const Example* ExampleSplit::first_conversation() const {
  const auto found =
      std::ranges::find_if(examples, [](const auto& example) { return !example->is_document; });
  return found != examples.end() ? found->get() : nullptr;
}

ConversationData::ConversationData(const DataSpec& spec, const std::vector<EntryExamples>& entries,
                                   const Examples* held_out) {
  const int64_t length = spec.block_size.value();
  const auto packed = [&](std::span<const std::shared_ptr<const Example>> examples) {
    return std::make_shared<PackedExamples>(Examples(examples.begin(), examples.end()), length,
                                            random_key(spec.seed, "packing"));
  };
  const auto pieces_of = [&](const Examples& examples) {
    for (const auto& example : examples) {
      digest = random_bits(digest, example->digest);
      for (const std::string& remark : example->remarks) ++remarks[remark];
    }
    digest = random_bits(digest, examples.size());
    return in_pieces(examples, length);
  };
  for (const EntryExamples& entry : entries) {
    const double fraction = held_out != nullptr || entry.validation ? 0 : spec.val_fraction;
    const bool has_tails = fraction > 0 && spec.data_rules.split_names != SplitNames::of_shards;
    std::vector<Examples> files;
    for (const Examples& file : entry.files) {
      if (has_tails || files.empty()) files.emplace_back();
      files.back().insert(files.back().end(), file.begin(), file.end());
    }
    std::vector<int64_t> sizes;
    for (Examples& file : files) {
      file = pieces_of(file);
      sizes.push_back(std::ssize(file));
    }
    const std::vector<int64_t> tails = tails_of(sizes, fraction);
    const size_t first = train.examples.size();
    for (size_t file = 0; file < files.size(); ++file) {
      const int64_t kept = std::ssize(files[file]) - tails[file];
      for (int64_t i = 0; i < std::ssize(files[file]); ++i)
        (i < kept ? train : validation).add(files[file][i], length);
    }
    if (entry.validation) {
      for (const auto& piece : pieces_of(*entry.validation)) validation.add(piece, length);
    }
    if (!spec.dataset_weights.empty())
      entry_rows.push_back(packed(std::span(train.examples).subspan(first)));
  }
  if (held_out != nullptr) {
    for (const auto& piece : pieces_of(*held_out)) validation.add(piece, length);
  }
  train_rows = packed(train.examples);
  validation_rows = packed(validation.examples);
}

std::string ConversationData::losses() const {
  const auto both = [&](int64_t ExampleSplit::*count) {
    return format_count(train.*count + validation.*count);
  };
  return fmt::format(
      "of {} conversations, {} were cut to fit {} tokens ({} of them left out, as no whole reply "
      "remained), "
      "and {} with no reply were left out",
      both(&ExampleSplit::conversations), both(&ExampleSplit::cut), train_rows->length + 1,
      both(&ExampleSplit::cut_to_nothing), both(&ExampleSplit::without_reply));
}

std::vector<std::string> ConversationData::notes() const {
  std::vector<std::string> lines;
  lines.reserve(remarks.size());
  for (const auto& [remark, count] : remarks)
    lines.push_back(fmt::format("note: {} ({})", remark, format_count(count, "time")));
  return lines;
}

std::vector<std::string> ConversationData::summary(const Tokenizer& tokenizer) const {
  std::vector<std::string> lines = {losses(), line_on("training", train, *train_rows),
                                    line_on("validation", validation, *validation_rows)};
  std::ranges::copy(notes(), std::back_inserter(lines));
  if (const Example* first = train.first_conversation())
    lines.push_back("the first example, with its loss mask in ⟦ ⟧: " +
                    with_marks(*first, tokenizer));
  return lines;
}

void ConversationData::check(const DataSpec& spec) const {
  const int64_t lost = train.cut_to_nothing + validation.cut_to_nothing;
  const int64_t all = train.conversations + validation.conversations;
  if (!has_begun && lost > 1 && lost * 10 > all) {
    refuse(
        "{} of the {} conversations in {} have no whole reply within a block_size of {}; raise "
        "block_size to {}, or shorten them",
        format_count(lost), format_count(all), spec.dataset[0], train_rows->length,
        std::max(train.length_for_all, validation.length_for_all));
  }
  const auto refuse_split = [&](const std::string& name, const ExampleSplit& split) {
    refuse("the dataset {} has no token in its loss mask; {}", name,
           split.cut_to_nothing > 0 ? "raise block_size, within which no reply ends"
                                    : "give it messages of the assistant, or set train_on to all");
  };
  if (train.examples.empty()) refuse_split(spec.dataset[0], train);
  if (validation.examples.empty() && !spec.val_dataset.empty())
    refuse_split(spec.val_dataset[0], validation);
  const std::vector<double> weights = spec.entry_weights();
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] > 0 && entry_rows[i]->rows.empty())
      refuse("the dataset {} has no token in its loss mask; give it a weight of 0",
             spec.dataset[i]);
  }
}

}  // namespace backspool
