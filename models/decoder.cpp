#include "models/decoder.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <optional>

#include "framework/autograd/recompute.h"
#include "framework/core/error.h"
#include "framework/nn/layers.h"
#include "models/families/family.h"
#include "models/hugging_face.h"
#include "models/layout.h"
#include "models/rope.h"

namespace backspool {
namespace {

constexpr int64_t kVocabMultiple = 64;  // Whole tiles for the head's products.

/// How the weights start: the deviations of their noise, and the last norm's gain.
struct Start {
  float embedding, reader, writer, head;  ///< Readers and writers are of the residual stream.
  float last_gain;

  static Start of(const DecoderSpec& spec) {
    switch (spec.init_style) {
      case InitStyle::nanogpt:  // Writers start smaller, as their outputs add up.
        return {0.02F, 0.02F, 0.02F / std::sqrt(2 * static_cast<float>(spec.depth())), 0.02F, 1};
      case InitStyle::modern:  // Logits start at 0. A tied head is not, so the gain before it is.
        return {1, 1 / std::sqrt(static_cast<float>(spec.width)), 0, 0,
                spec.tie_embeddings ? 0.0F : 1.0F};
    }
    __builtin_unreachable();
  }
};

/// The row of the embedding that its lookup does not train, or -1.
int64_t padding_row(const DecoderSpec& spec) {
  if (!spec.pad_token || !spec.family->freezes_padding) return -1;
  return *spec.pad_token + (*spec.pad_token < 0 ? spec.vocab_size : 0);
}

Norm make_norm(const Module& parent, std::string_view name, int64_t width, const NormSpec& norm,
               const Cut& cut = {}, float first_gain = 1, float output_scale = 1) {
  return {parent,
          name,
          width,
          norm.kind,
          norm.eps,
          norm.bias,
          cut,
          first_gain - norm.gain_offset,
          {norm.gain_offset, output_scale}};
}

/// A model with a `residual_scale` r computes x += r * part(norm(x)). We hold x / r instead, which
/// takes each part's output as it is. Only norms read it, and with eps / r^2 they give the same.
NormSpec for_stream(NormSpec norm, const DecoderSpec& spec) {
  norm.eps = static_cast<float>(norm.eps / (spec.residual_scale * spec.residual_scale));
  return norm;
}

/// YaRN lengthens both the queries and the keys, which comes to a larger scale for the scores.
AttentionShape with_final_scale(const AttentionSpec& mixer) {
  AttentionShape shape = mixer.shape;
  const double length = mixer.rope ? mixer.rope->attention_factor : 1;
  shape.scale = shape.score_scale() * static_cast<float>(length * length);
  return shape;
}

Tensor picked_rows(const Tensor& x, const Pass& pass) {
  return pass.picked ? embedding(pass.picked, x.view_rows(0, x.rows()), x.dtype()) : x;
}

class SelfAttention : public Module {
 public:
  SelfAttention(const Module& parent, const DecoderSpec& spec, const AttentionSpec& own,
                const NormSpec& norm, const Tensor& frequencies)
      : Module(parent, "attention"),
        heads_(own.shape, tensor_ranks()),
        shape_(heads_.of(with_final_scale(own))),
        dropout_(spec.dropout),
        frequencies_(frequencies),
        qkv_(*this, "qkv", spec.width, own.shape.qkv_width(), own.qkv_bias, Start::of(spec).reader,
             heads_.projection_rows(own.shape),
             {own.shape.query_width(), own.shape.kv_width(), own.shape.kv_width()}),
        out_(*this, "out", own.shape.query_width(), spec.width, own.out_bias,
             Start::of(spec).writer, Cut::of_columns(heads_.query_heads.scaled(shape_.head_size))),
        norm_(norm),
        query_gain_(head_gain("query_norm.gain", own.qk_norm)),
        key_gain_(head_gain("key_norm.gain", own.qk_norm)) {}

  Delta operator()(const Tensor& x, const Pass& pass, const LayerCache* cache) const {
    DropoutSite site = dropout(dropout_, pass.dropout_keys);
    site.first_head = heads_.query_heads.first;
    const Tensor mixed =
        attention(qkv_.with_untracked_bias(x, pass), shape_, frequencies_, cache, site, qkv_.bias(),
                  {query_gain_, key_gain_, norm_.eps, norm_.gain_offset}, pass.packing);
    return out_.delta(picked_rows(mixed, pass), pass);
  }

 private:
  /// Of QK-norm. Every rank has it, and finds its own heads' part of the gradient.
  const Tensor& head_gain(std::string_view name, bool wanted) const {
    const Piece shared{.is_copy = !tensor_ranks().is_first(), .sharers = tensor_ranks()};
    return parameter_if(wanted, name, {shape_.head_size}, {.value = 1 - norm_.gain_offset},
                        Cut::of_rows({shared}));
  }

  HeadShare heads_;
  AttentionShape shape_;
  float dropout_;
  const Tensor& frequencies_;
  Linear qkv_, out_;
  NormSpec norm_;
  const Tensor& query_gain_;
  const Tensor& key_gain_;
};

/// The residual stream and what is still to be added to it. Leaving that addition to the next
/// norm makes the two one kernel.
struct Stream {
  Tensor residual;
  Delta delta;
};

/// A block's part of `Recompute`.
struct Drops {
  bool norms = false, mlp = false;
  bool result = false;  ///< No one reads it, as when the block runs again for backward.
};

class Block : public Module {
 public:
  Block(const Module& parent, const DecoderSpec& spec, int64_t index, const Tensor& frequencies,
        bool is_held)
      : Module(parent, fmt::format("blocks.{}", index), is_held),
        layer_(spec.layers[index]),
        dropout_(spec.dropout),
        attention_norm_(
            make_norm(*this, "attention_norm", spec.width, for_stream(layer_.norm, spec))),
        attention_(*this, spec, layer_.mixer, layer_.norm, frequencies),
        attention_post_norm_(post_norm("attention_post_norm", spec.width)),
        mlp_norm_(make_norm(*this, "mlp_norm", spec.width, for_stream(layer_.norm, spec))),
        mlp_(*this, "mlp", spec.width, layer_.feed_forward.hidden, layer_.feed_forward.activation,
             layer_.feed_forward.bias, Start::of(spec).writer, Start::of(spec).reader),
        mlp_post_norm_(post_norm("mlp_post_norm", spec.width)) {}

  Stream operator()(const Stream& in, const Pass& pass, const LayerCache* cache,
                    Drops drops = {}) const {
    const SumAndNorm first = add_into(attention_norm_, in.residual, in.delta, pass, drops.norms);
    return after_first_norm(first, pass, cache, drops);
  }

  /// It keeps one array, the sum that enters it, and backward skips its last product.
  Stream recomputed(const Stream& in, const Pass& pass) const {
    const SumAndNorm first = add_into(attention_norm_, in.residual, in.delta, pass, true);
    const std::vector<Tensor> out = recompute(
        [this, pass, sum = first.sum, fresh = first.normed, saved = Saved(first.normed)]() mutable {
          const bool is_again = !fresh;
          const Tensor normed = is_again ? saved.get() : std::exchange(fresh, {});
          const Drops drops{.result = is_again && !mlp_post_norm_};
          const auto [residual, delta] = after_first_norm({sum, normed}, pass, nullptr, drops);
          return std::vector{residual, delta.value};
        });
    return {out[0], {out[1], mlp_post_norm_ ? Tensor() : mlp_.output_bias()}};
  }

 private:
  SumAndNorm add_into(const Norm& norm, const Tensor& residual, const Delta& delta,
                      const Pass& pass, bool drops_output) const {
    SumAndNorm out = norm.add(residual, delta, dropout_, pass);
    if (drops_output)
      remake_in_backward(out.normed, [&norm, sum = out.sum, pass] { return norm(sum, pass); });
    return out;
  }

  /// Positions do not mix after attention, so those that are not picked are dropped there.
  Stream after_first_norm(const SumAndNorm& first, const Pass& pass, const LayerCache* cache,
                          Drops drops) const {
    const auto through = [&](const std::optional<Norm>& norm, const Delta& delta) {
      return norm ? Delta{norm->add({}, delta, 0, pass).normed} : delta;
    };
    const auto [y, g] = add_into(
        mlp_norm_, picked_rows(first.sum, pass),
        through(attention_post_norm_, attention_(first.normed, pass, cache)), pass, drops.norms);
    return {y, through(mlp_post_norm_, mlp_.delta(g, pass, drops.mlp, drops.result))};
  }

  std::optional<Norm> post_norm(std::string_view name, int64_t width) const {
    if (!layer_.post_norms) return std::nullopt;
    return make_norm(*this, name, width, layer_.norm);
  }

  LayerSpec layer_;
  float dropout_;
  Norm attention_norm_;
  SelfAttention attention_;
  std::optional<Norm> attention_post_norm_;
  Norm mlp_norm_;
  Mlp mlp_;
  std::optional<Norm> mlp_post_norm_;
};

class Decoder final : public LanguageModel, Module {
 public:
  Decoder(const DecoderSpec& spec, const Mesh& ranks)
      : LanguageModel(ranks),
        Module(store()),
        spec_(spec),
        layers_(stage_layers(spec, ranks.pipeline)),
        tokens_(vocabulary_matrix("tokens", true, spec.tie_embeddings)),
        places_(parameter_if(spec.learned_positions, "places", {spec.context, spec.width},
                             {.deviation = Start::of(spec).embedding},
                             ranks.model.is_first() ? Cut() : Cut::nothing(),
                             {.role = Role::embedding, .stays_float = true})),
        blocks_(make_blocks()),
        // The head is linear, so this norm's gain scales the logits at no cost.
        norm_(make_norm(*this, "norm", spec.width, for_stream(spec.final_norm, spec),
                        ranks.pipeline.is_last() ? Cut() : Cut::nothing(),
                        Start::of(spec).last_gain, static_cast<float>(spec.logit_scale))),
        head_(spec.tie_embeddings ? tokens_ : vocabulary_matrix("head", false, true)) {}

  Tensor run_stage(const Tensor& ids, const Tensor& input, const Pass& pass) const override {
    const KvCache* cache = pass.cache;
    require(!pass.recompute || cache == nullptr, "Pass: a pass with a cache cannot be recomputed");
    Stream stream = input ? unpacked(input) : embedded(ids, pass);
    Pass each = pass;
    for (int64_t i = layers_.first; i < layers_.end; ++i) {
      store().reach({marks_[i], marks_[i + 1]});
      const int64_t n = i - layers_.first;
      const LayerCache own = cache != nullptr ? cache->layer(n, pass.sequences) : LayerCache();
      each.picked = i + 1 == spec_.depth() ? pass.picked : Tensor();
      const Drops drops{n < pass.recompute.norms, n < pass.recompute.mlps};
      stream = n < pass.recompute.blocks
                   ? blocks_[i].recomputed(stream, each)
                   : blocks_[i](stream, each, own.keys ? &own : nullptr, drops);
    }
    if (!mesh().pipeline.is_last()) return packed(stream);
    store().reach({marks_.back(), std::ssize(store().parameters())});
    return norm_.add(stream.residual, stream.delta, spec_.dropout, pass).normed;
  }

  Tensor blank_boundary(const Shape& ids) const override {
    return Tensor::empty(store().device(), {ids[0], ids[1], spec_.width * (keeps_delta() ? 2 : 1)},
                         store().precision().activations);
  }

  const Tensor& head() const override { return head_; }

  CacheShape cache_shape() const override {
    const AttentionShape& heads = spec_.layers[layers_.first].mixer.shape;
    std::vector<int64_t> windows;
    for (const LayerSpec& layer : spec_.layers) {
      const int64_t window = layer.mixer.shape.window;
      windows.push_back(window < spec_.context ? window : 0);
    }
    return {windows, layers_, HeadShare(heads, tensor_ranks()).of(heads),
            store().precision().activations};
  }

  int64_t vocab_size() const override { return spec_.vocab_size; }
  int64_t context_length() const override { return spec_.context; }

  double training_flops_per_token(int64_t length) const override {
    // Tables that are only looked up cost no arithmetic.
    const int64_t looked_up = (spec_.learned_positions ? spec_.context : 0) +
                              (spec_.tie_embeddings ? 0 : spec_.vocab_size);
    const int64_t multiplied = store().count() - looked_up * spec_.width;
    int64_t attended = 0;
    for (const LayerSpec& layer : spec_.layers) attended += layer.mixer.shape.query_width();
    return 6.0 * static_cast<double>(multiplied) +
           12.0 * static_cast<double>(attended) * static_cast<double>(length);
  }

  std::string_view text_module() const override { return spec_.family->text_module; }
  std::string config_json(DType dtype) const override {
    return backspool::config_json(spec_, dtype);
  }
  std::vector<StoredTensor> stored_tensors() const override {
    return backspool::stored_tensors(spec_, store());
  }

 private:
  Stream embedded(const Tensor& ids, const Pass& pass) const {
    store().reach({0, marks_[0]});
    const DType dtype = store().precision().activations;
    const Tensor places = tensor_ranks().is_first() ? places_ : Tensor();
    const Tensor& positions = pass.packing.positions;
    Tensor own = pass.adapters.embedding(
        ids, tokens_, dtype, positions ? Tensor() : places, classes(), padding_row(spec_),
        static_cast<float>(spec_.embedding_scale / spec_.residual_scale));
    if (positions && places) own = add(own, embedding(positions, places, dtype));
    return {.delta = {sum_over(std::move(own), tensor_ranks())}};
  }

  /// Dropout belongs to the next stage's first norm, which then needs the two parts apart.
  bool keeps_delta() const { return spec_.dropout > 0; }
  Tensor packed(const Stream& s) const {
    return keeps_delta() ? concatenate({s.residual, s.delta.sum()})
                         : add(s.residual, s.delta.sum());
  }
  Stream unpacked(const Tensor& x) const {
    if (!keeps_delta()) return {.delta = {x}};
    return {slice(x, 0, spec_.width), {slice(x, spec_.width, spec_.width)}};
  }

  /// A tied matrix is on the first stage and on the last.
  const Tensor& vocabulary_matrix(std::string_view name, bool embeds, bool projects) const {
    const Group& stages = mesh().pipeline;
    const bool is_held = (embeds && stages.is_first()) || (projects && stages.is_last());
    const bool is_twice = is_held && embeds && projects && stages.size() > 1;
    const Piece piece{classes(), is_twice && stages.is_last(),
                      is_twice ? stages.part(0, 2, stages.size() - 1) : Group()};
    return parameter(name, {spec_.vocab_size, spec_.width},
                     {.deviation = embeds ? Start::of(spec_).embedding : Start::of(spec_).head},
                     is_held ? Cut::of_rows({piece}) : Cut::nothing(),
                     round_up(ceil_div(spec_.vocab_size, tensor_ranks().size()), kVocabMultiple),
                     {embeds ? Role::embedding : Role::head});
  }

  std::deque<Block> make_blocks() {
    std::map<std::vector<float>, const Tensor*> rotations;  // Layers that turn alike share one.
    std::deque<Block> blocks;
    const Module& root = *this;
    for (int64_t i = 0; i < spec_.depth(); ++i) {
      const AttentionSpec& mixer = spec_.layers[i].mixer;
      const std::vector<float> angles =
          mixer.rope ? rope_frequencies(*mixer.rope, mixer.shape.head_size) : std::vector<float>();
      const Tensor*& frequencies = rotations[angles];
      if (frequencies == nullptr) frequencies = &constant(angles);
      marks_.push_back(std::ssize(store().parameters()));
      blocks.emplace_back(root, spec_, i, *frequencies, layers_.contains(i));
    }
    marks_.push_back(std::ssize(store().parameters()));
    return blocks;
  }

  DecoderSpec spec_;
  Range layers_;
  std::vector<int64_t> marks_;  ///< How many parameters come before each block, and before the end.
  const Tensor& tokens_;
  const Tensor& places_;
  std::deque<Block> blocks_;
  Norm norm_;
  const Tensor& head_;
};

}  // namespace

std::unique_ptr<LanguageModel> make_decoder(const DecoderSpec& spec, const Mesh& mesh) {
  const std::string problem = layout_problem(spec, mesh.tensor.size(), mesh.pipeline.size());
  if (!problem.empty()) refuse("{}", problem);
  return std::make_unique<Decoder>(spec, mesh);
}

}  // namespace backspool
