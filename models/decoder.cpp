#include "models/decoder.h"

#include <deque>
#include <optional>

#include "framework/core/error.h"
#include "models/families/family.h"
#include "models/hugging_face.h"
#include "models/layers/block.h"
#include "models/layout.h"

namespace backspool {
namespace {

constexpr int64_t kVocabMultiple = 64;  // Whole tiles for the head's products.

Tensor times_number(const Tensor& x, const Tensor& number) {
  return number ? multiply(x.reshape({x.count(), 1}), number).reshape(x.shape()) : x;
}

class Decoder final : public LanguageModel, Module {
 public:
  Decoder(const DecoderSpec& spec, const Mesh& ranks)
      : LanguageModel(ranks),
        Module(store()),
        spec_(spec),
        layers_(stage_layers(spec, ranks.pipeline)),
        tokens_(vocabulary_matrix("tokens", true, spec.tie_embeddings)),
        places_(parameter_if(spec.learned_positions, "places", {spec.context, spec.width},
                             {.deviation = WeightStart::of(spec).embedding},
                             ranks.model.is_first() ? Cut() : Cut::nothing(),
                             {.role = Role::embedding, .stays_float = true})),
        layer_embeddings_(make_layer_embeddings()),
        blocks_(make_blocks()),
        // The head is linear, so this norm's gain scales the logits at no cost.
        norm_(make_norm(*this, "norm", spec.width, for_stream(spec.final_norm, spec),
                        ranks.pipeline.is_last() ? Cut() : Cut::nothing(),
                        WeightStart::of(spec).last_gain, static_cast<float>(spec.logit_scale))),
        head_(spec.tie_embeddings ? tokens_ : vocabulary_matrix("head", false, true)) {}

  Tensor run_stage(const Tensor& ids, const Tensor& input, const Pass& pass) const override {
    require(!pass.recompute || pass.cache == nullptr,
            "Pass: a pass with a cache cannot be recomputed");
    SideInputs side;
    Stream stream = input ? unpacked(input, side) : embedded(ids, pass, side);
    Pass each = pass;
    const int64_t picking = picking_layer(ids, pass);
    for (int64_t i = layers_.first; i < layers_.end; ++i) {
      store().reach({marks_[i], marks_[i + 1]});
      const int64_t n = i - layers_.first;
      each.picked = i >= picking ? pass.picked : Tensor();
      side.has_only_picked = i > picking;
      const Drops drops{n < pass.recompute.norms, n < pass.recompute.mlps};
      stream = n < pass.recompute.blocks ? blocks_[i].recomputed(stream, side, each)
                                         : blocks_[i](stream, side, each, drops);
    }
    if (!mesh().pipeline.is_last()) return packed(stream, side);
    store().reach({marks_.back(), std::ssize(store().parameters())});
    return norm_.add(stream.residual, stream.delta, spec_.dropout, pass, stream.scale).normed;
  }

  Tensor blank_boundary(const Shape& ids) const override {
    const int64_t columns = spec_.width * (keeps_delta() ? 2 : 1) + layer_embedding_columns();
    return Tensor::empty(store().device(), {ids[0], ids[1], columns},
                         store().precision().activations);
  }

  const Tensor& head() const override { return head_; }
  float logit_cap() const override { return spec_.logit_cap; }

  CacheShape cache_shape() const override {
    std::vector<CacheShape::Need> needs;
    needs.reserve(blocks_.size());
    for (const Block& block : blocks_) needs.push_back(block.mixer().cache_need());
    return {needs, layers_, store().precision().activations};
  }

  RouterShape routers() const override {
    const ExpertsSpec* experts = spec_.experts();
    if (experts == nullptr) return {};
    RouterShape shape{spec_.depth(), experts->count, experts->used};
    for (int64_t i = 0; i < spec_.depth(); ++i) {
      if (!spec_.layers[i].experts) continue;
      ++shape.sparse_layers;
      if (layers_.contains(i)) ++shape.own_sparse_layers;
    }
    return shape;
  }

  int64_t vocab_size() const override { return spec_.vocab_size; }
  int64_t context_length() const override { return spec_.context; }

  double training_flops_per_token(int64_t length) const override {
    // Tables that are only looked up cost no arithmetic.
    const int64_t looked_up = (spec_.learned_positions ? spec_.context : 0) +
                              (spec_.tie_embeddings ? 0 : spec_.vocab_size);
    const int64_t multiplied = active_parameters() - looked_up * spec_.width -
                               spec_.vocab_size * layer_embedding_columns();
    double flops = 6.0 * static_cast<double>(multiplied);
    for (const Block& block : blocks_) flops += block.mixer().mixing_flops_per_token(length);
    return flops;
  }

  std::string_view text_module() const override { return spec_.family->text_module; }
  std::string config_json(DType dtype) const override {
    return backspool::config_json(spec_, dtype);
  }
  std::vector<StoredTensor> stored_tensors() const override {
    return backspool::stored_tensors(spec_, store());
  }

 private:
  Stream embedded(const Tensor& ids, const Pass& pass, SideInputs& side) const {
    store().reach({0, marks_[0]});
    const DType dtype = store().precision().activations;
    const Tensor places = tensor_ranks().is_first() ? places_ : Tensor();
    const Tensor& positions = pass.packing.positions;
    Tensor own = pass.adapters.embedding(
        ids, tokens_, dtype, positions ? Tensor() : places, classes(), padding_row(spec_),
        static_cast<float>(spec_.embedding_scale / spec_.residual_scale));
    if (positions && places) own = add(own, embedding(positions, places, dtype));
    own = sum_over(std::move(own), tensor_ranks());
    if (layer_embeddings_) side.layer_embeddings = (*layer_embeddings_)(ids, own, pass);
    return {.delta = {own}};
  }

  /// The last layer whose mixer needs every position. Those after it only borrow keys and values.
  int64_t picking_layer(const Tensor& ids, const Pass& pass) const {
    int64_t layer = spec_.depth() - 1;
    const bool drops_rows = pass.picked && pass.picked.count() < ids.count();
    while (drops_rows && spec_.layers[layer].mixer.lender) --layer;
    return layer;
  }

  int64_t layer_embedding_columns() const { return spec_.depth() * spec_.layer_embedding_width; }
  /// Dropout belongs to the next stage's first norm, which then needs the two parts apart.
  bool keeps_delta() const { return spec_.dropout > 0; }

  /// What one stage gives the next.
  Tensor packed(const Stream& s, const SideInputs& side) const {
    std::vector<Tensor> parts = {s.residual, s.delta.sum()};
    if (!keeps_delta()) parts = {add(parts[0], parts[1])};
    for (Tensor& part : parts) part = times_number(part, s.scale);
    if (layer_embeddings_) parts.push_back(side.layer_embeddings);
    return parts.size() == 1 ? parts[0] : concatenate(parts);
  }
  Stream unpacked(const Tensor& x, SideInputs& side) const {
    const int64_t width = spec_.width, last = layer_embedding_columns();
    if (layer_embeddings_) side.layer_embeddings = slice(x, x.columns() - last, last);
    if (keeps_delta()) return {slice(x, 0, width), {slice(x, width, width)}};
    return {.delta = {layer_embeddings_ ? slice(x, 0, width) : x}};
  }

  /// A tied matrix is on the first stage and on the last.
  const Tensor& vocabulary_matrix(std::string_view name, bool embeds, bool projects) const {
    const Group& stages = mesh().pipeline;
    const bool is_held = (embeds && stages.is_first()) || (projects && stages.is_last());
    const bool is_twice = is_held && embeds && projects && stages.size() > 1;
    const Piece piece{classes(), is_twice && stages.is_last(),
                      is_twice ? stages.part(0, 2, stages.size() - 1) : Group()};
    return parameter(
        name, {spec_.vocab_size, spec_.width},
        {.deviation = embeds ? WeightStart::of(spec_).embedding : WeightStart::of(spec_).head},
        is_held ? Cut::of_rows({piece}) : Cut::nothing(),
        round_up(ceil_div(spec_.vocab_size, tensor_ranks().size()), kVocabMultiple),
        {embeds ? Role::embedding : Role::head});
  }

  std::optional<LayerEmbeddings> make_layer_embeddings() const {
    if (spec_.layer_embedding_width == 0) return std::nullopt;
    return LayerEmbeddings(*this, spec_, classes(), mesh().pipeline.is_first());
  }

  std::deque<Block> make_blocks() {
    std::deque<Block> blocks;
    const Module& root = *this;
    for (int64_t i = 0; i < spec_.depth(); ++i) {
      marks_.push_back(std::ssize(store().parameters()));
      blocks.emplace_back(root, spec_, i, layers_.contains(i));
    }
    marks_.push_back(std::ssize(store().parameters()));
    return blocks;
  }

  DecoderSpec spec_;
  Range layers_;
  std::vector<int64_t> marks_;  ///< How many parameters come before each block, and before the end.
  const Tensor& tokens_;
  const Tensor& places_;
  std::optional<LayerEmbeddings> layer_embeddings_;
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
