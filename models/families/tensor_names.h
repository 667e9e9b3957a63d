// What the decoder's parameters are called in a Hugging Face checkpoint and in a GGUF file.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "framework/nn/language_model.h"

namespace backspool {

struct NamedTensor {
  StoredTensor stored;
  /// Its name in a GGUF file. With several, each takes an equal share of its rows.
  std::vector<std::string> gguf;
};

/// A family lists its modules here, in the order of the forward pass. A module that this model does
/// not have is skipped, and a bias is named if there is one.
class TensorNames {
 public:
  /// A module's three names, without their layer's prefix or an ending such as ".weight".
  struct Names {
    std::string ours, theirs;
    std::vector<std::string> gguf;
  };

  explicit TensorNames(const ParameterStore& store);

  /// What comes before all of their names but the head's. The bare model is saved without it.
  std::string prefix = "model.";
  /// What older files have in its place, and before the head's name.
  std::string older_prefix, older_head_prefix;
  /// GPT-2's files have every bias, and their matrices are [inputs, outputs].
  bool is_conv1d = false;

  /// The embedding, and the head unless that is tied to it.
  void vocabulary(const std::string& theirs);
  void positions(const std::string& theirs);
  /// The modules up to `leave_layers` are this layer's, which they call "<theirs>.<index>".
  void enter_layer(const std::string& theirs, int64_t index);
  void leave_layers();
  void norm(const Names& names);
  /// `rows` of our matrix, if theirs is one of several that we fuse. `place` gives their
  /// number for each of those rows, if they have another order.
  void linear(const Names& names, Range rows = Range::everything(),
              const std::function<int64_t(int64_t)>& place = {});
  /// A parameter by its whole names, endings included. The result lasts until the next is named,
  /// and is null if the model has no such parameter.
  StoredTensor* tensor(const Names& names);
  /// A module that files may have, and that no model reads.
  void leftover(const std::string& theirs);

  std::vector<NamedTensor> all;

 private:
  const Parameter* find(const std::string& ours, const char* ending) const;
  StoredTensor& add(const Names& names, const Parameter* parameter, const char* ending,
                    Range rows = Range::everything());
  void add_bias(const Names& names, int64_t outputs, Range rows);

  std::map<std::string, const Parameter*> parameters_;
  std::string our_layer_, their_layer_, gguf_layer_;
};

}  // namespace backspool
