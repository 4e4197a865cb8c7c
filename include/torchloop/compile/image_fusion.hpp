#pragma once

#include <map>
#include <optional>
#include <torchloop/compile/program.hpp>
#include <torchloop/compile/traced_call.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Turns the pools and norms between convolutions into `ImageOp`s. An activation joins one where
/// nothing else needs the values between the two, forward or backward.
class ImageFusion {
 public:
  explicit ImageFusion(Program& program) : program_(program), stages_(program.stages) {
    for (std::size_t i = 0; i < stages_.size(); ++i) {
      for (const auto& use : stages_[i].uses) users_[use.first].push_back(i);
    }
  }

  void apply() {
    for (std::size_t i = 0; i < stages_.size(); ++i) {
      const auto name = call(i).name();
      if (name == "max_pool2d_with_indices") pool(i);
      if (name == "native_group_norm" || name == "native_batch_norm") norm(i);
    }
    for (const auto i : joined_) stages_[i].call = nullptr;
    std::erase_if(stages_, [](const Stage& stage) { return stage.call == nullptr; });
  }

 private:
  using Activation = ImageOp::Activation;
  using Number = std::optional<std::size_t>;

  /// A vector's lanes are channels.
  static constexpr std::int64_t least_channels = 16;

  TracedCall call(std::size_t i) const { return {program_.trace, *stages_[i].call}; }
  static std::optional<View> copy_of(const View* view) {
    return view != nullptr ? std::optional(*view) : std::nullopt;
  }

  static bool is_image(const View* view) {
    if (view == nullptr || view->sizes.size() != 4 || view->dtype != at::kFloat || view->negated)
      return false;
    return view->has_channels_last() && view->sizes[1] >= least_channels && view->numel() > 0;
  }

  static bool are_same(const View* a, const View* b) {
    return is_image(a) && is_image(b) && a->buffer == b->buffer && a->offset == b->offset &&
           a->sizes == b->sizes;
  }

  /// The first call of this name that uses a view's buffer.
  Number user_of(const View& view, std::string_view name) const {
    const auto& users = users_.at(view.buffer);
    const auto found =
        std::ranges::find(users, name, [&](std::size_t i) { return call(i).name(); });
    return found != users.end() ? Number(*found) : std::nullopt;
  }

  /// Whether no other stage uses a buffer from `first` on, and nothing does after the run.
  bool is_only_for(const View& view, std::size_t first,
                   std::initializer_list<Number> stages) const {
    return !program_.buffers[view.buffer].outlives_run() &&
           std::ranges::all_of(users_.at(view.buffer), [&](std::size_t i) {
             return i < first || std::ranges::count(stages, i) > 0;
           });
  }

  bool stays_between(const View* view, std::size_t first, std::size_t last) const {
    return view == nullptr || std::ranges::none_of(users_.at(view->buffer), [&](std::size_t i) {
             const auto use = stages_[i].uses.find(view->buffer);
             return i > first && i < last && use != stages_[i].uses.end() && use->second.is_written;
           });
  }

  const View* result_of(std::size_t i) const {
    return call(i).is_in_place() ? call(i).view(0) : call(i).result();
  }

  /// Whether a call is the gradient of an activation whose saved value is `saved`.
  bool is_slope_at(std::size_t i, const View* saved) const {
    return are_same(call(i).view(1), saved) && is_image(call(i).view(0)) &&
           is_image(call(i).result()) &&
           (call(i).name() == "silu_backward" || call(i).number(2) == 0);
  }

  void replace(std::size_t i, const ImageOp& op) {
    stages_[i].uses.clear();
    op.for_each_use([&](const View& view, bool is_written) {
      stages_[i].add_use(view.buffer, {is_written, true});
    });
    stages_[i].image = op;
  }

  /// (x, window, stride, padding, dilation, whether sizes round up) to (result, indices)
  void pool(std::size_t i) {
    const auto forward = call(i);
    if (!is_image(forward.view(0)) || !is_image(forward.result())) return;
    const auto pair = [&](std::size_t argument) {
      const auto given = forward.integers(forward.integers(argument).empty() ? 1 : argument);
      return std::array{given.front(), given.back()};
    };
    const auto back = user_of(*forward.result(1), "max_pool2d_with_indices_backward");
    if (pair(4) != std::array<std::int64_t, 2>{1, 1} || pair(1)[0] * pair(1)[1] > 255 ||
        !is_only_for(*forward.result(1), i, {i, back}) ||
        (back && !(is_image(call(*back).view(0)) && is_image(call(*back).result()))))
      return;
    ImageOp op{.kind = ImageOp::Kind::pool,
               .image = *forward.view(0),
               .result = *forward.result(),
               .window = pair(1),
               .stride = pair(2),
               .padding = pair(3)};
    program_.buffers.push_back(
        {Buffer::Kind::made, static_cast<std::size_t>(forward.result()->numel())});
    op.places = View{program_.buffers.size() - 1, at::kByte, 0, forward.result()->sizes,
                     forward.result()->strides};
    const auto slope = join_relu_before(i, back, op);
    replace(i, op);
    if (!back) return;
    op.kind = ImageOp::Kind::pool_backward;
    op.gradient = *call(*back).view(0);
    op.result = *call(slope.value_or(*back)).result();
    replace(*back, op);
  }

  /// Returns the stage of the ReLU's gradient, if that has joined too.
  Number join_relu_before(std::size_t i, Number back, ImageOp& op) {
    const auto relu = user_of(op.image, "relu"), slope = user_of(op.image, "threshold_backward");
    if (!relu || *relu > i || std::ranges::count(joined_, *relu) > 0 ||
        !are_same(result_of(*relu), &op.image) || !is_image(call(*relu).view(0)) ||
        !is_only_for(op.image, *relu, {relu, i, back, slope}) ||
        !stays_between(call(*relu).view(0), *relu, i) || back.has_value() != slope.has_value())
      return std::nullopt;
    if (back && slope &&
        !(is_slope_at(*slope, &op.image) && are_same(call(*slope).view(0), call(*back).result()) &&
          is_only_for(*call(*back).result(), 0, {back, slope})))
      return std::nullopt;
    op.image = *call(*relu).view(0);
    op.activation = Activation::relu;
    joined_.push_back(*relu);
    if (slope) joined_.push_back(*slope);
    return slope;
  }

  /// Both start with (x, weight, bias), and give (result, mean, inverse deviation).
  void norm(std::size_t i) {
    const auto forward = call(i);
    const bool has_groups = forward.name() == "native_group_norm";
    if (!is_image(forward.view(0)) || !is_image(forward.result()) ||
        !(has_groups || forward.constant(5).toBool()))
      return;
    ImageOp op{.kind = ImageOp::Kind::norm,
               .image = *forward.view(0),
               .result = *forward.result(),
               .groups = has_groups ? forward.integer(6) : 0,
               .epsilon = forward.number(7).value_or(0),
               .momentum = has_groups ? 0 : forward.number(6).value_or(0),
               .weight = copy_of(forward.view(1)),
               .bias = copy_of(forward.view(2)),
               .mean = copy_of(forward.result(1)),
               .inverse_deviation = copy_of(forward.result(2)),
               .running_mean = copy_of(forward.view(3)),
               .running_variance = copy_of(forward.view(4))};
    if (!has_plain_vectors(op)) return;
    auto back = user_of(*forward.result(1),
                        has_groups ? "native_group_norm_backward" : "native_batch_norm_backward");
    if (back &&
        !(are_same(call(*back).view(1), &op.image) && is_image(call(*back).view(0)) &&
          stays_between(forward.view(1), i, *back) && stays_between(forward.view(2), i, *back) &&
          (call(*back).result() == nullptr || is_image(call(*back).result()))))
      back.reset();
    const auto slope = join_activation_after(i, back, op);
    replace(i, op);
    if (!back) return;
    op.kind = ImageOp::Kind::norm_backward;
    op.running_mean = op.running_variance = std::nullopt;
    op.gradient = *call(slope.value_or(*back)).view(0);
    op.result = copy_of(call(*back).result());
    op.of_weight = copy_of(call(*back).result(1));
    op.of_bias = copy_of(call(*back).result(2));
    replace(*back, op);
  }

  static bool has_plain_vectors(const ImageOp& op) {
    bool is_plain = true;
    op.for_each_use([&](const View& view, bool) {
      is_plain = is_plain && view.dtype == at::kFloat && !view.negated &&
                 (view.sizes.size() != 1 || view.strides[0] == 1);
    });
    return is_plain;
  }

  /// Returns the stage of the activation's gradient, if that has joined too.
  Number join_activation_after(std::size_t i, Number back, ImageOp& op) {
    const auto* normed = call(i).result();
    const auto silu = user_of(*normed, "silu"), act = silu ? silu : user_of(*normed, "relu");
    if (!act || !are_same(call(*act).view(0), normed) || !is_image(result_of(*act)) ||
        (silu && call(*act).is_in_place()))
      return std::nullopt;
    const auto* saved = silu ? normed : result_of(*act);
    const auto slope = user_of(*saved, silu ? "silu_backward" : "threshold_backward");
    const bool is_alone = call(*act).is_in_place()
                              ? users_.at(normed->buffer)[1] == *act
                              : is_only_for(*normed, 0, {i, act, back ? slope : Number()});
    if (!is_alone) return std::nullopt;
    const bool slope_joins = back && slope && is_slope_at(*slope, saved) &&
                             are_same(call(*slope).result(), call(*back).view(0)) &&
                             is_only_for(*call(*slope).result(), 0, {slope, back}) &&
                             stays_between(call(*slope).view(0), *slope, *back) &&
                             stays_between(saved, *act, *slope);
    if (back && !slope_joins) return std::nullopt;
    op.result = *result_of(*act);
    op.activation = silu ? Activation::silu : Activation::relu;
    joined_.push_back(*act);
    if (slope_joins) joined_.push_back(slope.value_or(0));
    return slope_joins ? slope : std::nullopt;
  }

  Program& program_;
  std::vector<Stage>& stages_;
  /// For each buffer, the stages that used it before this pass.
  std::map<std::size_t, std::vector<std::size_t>> users_;
  /// The activations that other stages have taken over.
  std::vector<std::size_t> joined_;
};

inline void fuse_image_calls(Program& program) { ImageFusion(program).apply(); }

}}}  // namespace torchloop::v1::detail
