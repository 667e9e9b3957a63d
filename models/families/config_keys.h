// Reads the kinds of value that many families' config.json have, as transformers 4 and 5 write
// them. Each refuses a value by its key.
#pragma once

#include <optional>
#include <vector>

#include "models/decoder_spec.h"

namespace backspool {

int64_t size_in(const Json& value, std::optional<int64_t> fallback = {});
double positive_in(const Json& value, std::optional<double> fallback = {});
/// A number that scales activations.
double multiplier_in(const Json& value, std::optional<double> fallback = {});
void refuse_if(bool is_unsupported, const Json& value);
/// Of rotated heads, whose size and number of key heads came from these two values.
void check_heads(const AttentionShape& shape, const Json& size, const Json& kv_heads);

/// Whether each of `layer_types` is of that type, and not full attention. Empty if the key is
/// absent.
std::vector<bool> layers_of_type_in(const Json& types, int64_t depth, std::string_view type);
/// The same for those that have a window.
std::vector<bool> windowed_layers_in(const Json& types, int64_t depth);

/// One object of rotary parameters. `theta` and `original_context` serve where it has none.
RopeSpec rope_in(const Json& parameters, double theta, int64_t original_context,
                 bool rotates_part = false);
Json rope_parameters_in(const Json& config);
/// The rotation of a config whose layers all have the same.
RopeSpec shared_rope_in(const Json& config, int64_t context, double usual_theta = 10000,
                        bool rotates_part = false);

}  // namespace backspool
