#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <torchloop/compile/formulas.hpp>
#include <torchloop/compile/program.hpp>
#include <torchloop/compile/traced_call.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Lays the images around convolutions out with their channels last, which oneDNN takes with no
/// reordering. It changes only buffers that begin and end inside the program, and copies the
/// others.
class ChannelsLast {
 public:
  explicit ChannelsLast(Program& program) : program_(program), trace_(program.trace) {}

  void apply() {
    for (const auto& stage : program_.stages) note_convolution({trace_, *stage.call});
    if (sides_.empty()) return;
    for (const auto& stage : program_.stages) note_uses({trace_, *stage.call});
    while (part_norms_from_others()) {
    }
    for (auto& view : trace_.views) {
      if (const auto image = images_.find(view.buffer); image != images_.end())
        view = moved(view, image->second).value_or(view);
    }
    for (auto& stage : std::exchange(program_.stages, {})) {
      const auto after = copy_other_images(stage);
      std::erase_if(copies_, [&](const auto& copy) {
        const auto use = stage.uses.find(trace_.views[copy.first].buffer);
        return use != stage.uses.end() && use->second.is_written;
      });
      const auto position = program_.stages.emplace_back(std::move(stage)).position;
      if (after) add_copy(after->first, after->second, position);
    }
  }

 private:
  struct Image {
    std::int64_t channels, pixels;
  };

  void note_convolution(const TracedCall& call) {
    if (call.name() != "convolution" || call.result() == nullptr ||
        call.result()->sizes.size() != 4)
      return;
    for (const auto* view : {call.view(0), call.result()}) {
      if (view != nullptr) sides_.insert({view->sizes[0], view->sizes[2] * view->sizes[3]});
    }
  }

  /// Below autograd, some operators rely on the layout that their caller made sure of.
  static bool takes_any_layout(const TracedCall& call) {
    static const std::set<std::string_view> names{"convolution",
                                                  "convolution_backward",
                                                  "max_pool2d_with_indices",
                                                  "max_pool2d_with_indices_backward",
                                                  "avg_pool2d",
                                                  "avg_pool2d_backward",
                                                  "_adaptive_avg_pool2d",
                                                  "_adaptive_avg_pool2d_backward",
                                                  "native_batch_norm",
                                                  "native_batch_norm_backward",
                                                  "native_group_norm",
                                                  "native_group_norm_backward",
                                                  "upsample_nearest2d",
                                                  "upsample_nearest2d_backward",
                                                  "upsample_bilinear2d",
                                                  "upsample_bilinear2d_backward",
                                                  "cat",
                                                  "clone",
                                                  "copy",
                                                  "_to_copy",
                                                  "sum",
                                                  "mean",
                                                  "mm",
                                                  "addmm"};
    return names.contains(call.name()) || formula_named(call.name()) != nullptr;
  }

  void note_uses(const TracedCall& call) {
    for (std::size_t i = 0; i < call.node().outputs.size(); ++i) {
      const auto* made = call.result(i);
      const bool is_of_weights = call.name() == "convolution_backward" && i > 0;
      if (made == nullptr || made->sizes.size() < 3 || made->sizes.size() > 4 || is_of_weights ||
          !made->is_contiguous() || made->offset != 0)
        continue;
      const auto& sizes = made->sizes;
      const auto pixels = c10::multiply_integers(c10::IntArrayRef(sizes).slice(2));
      const auto& buffer = program_.buffers[made->buffer];
      const bool is_image = sides_.contains({sizes[0], pixels}) ||
                            call.name().find("pool2d") != std::string_view::npos ||
                            reads_an_image_of(call, sizes);
      if (is_image && !buffer.outlives_run() && made->numel() > 0 && pixels > 1 &&
          buffer.bytes == static_cast<std::size_t>(made->numel()) * c10::elementSize(made->dtype))
        images_[made->buffer] = {sizes[1], pixels};
    }
    trace_.for_each_use(call.node(), [&](const View& view, bool) {
      const auto image = images_.find(view.buffer);
      if (image != images_.end() && !(takes_any_layout(call) && moved(view, image->second)))
        images_.erase(image);
    });
  }

  bool reads_an_image_of(const TracedCall& call, const c10::DimVector& sizes) const {
    bool does = false;
    trace_.for_each_use(call.node(), [&](const View& view, bool) {
      does |= view.sizes == sizes && images_.contains(view.buffer);
    });
    return does;
  }

  /// GroupNorm's kernels take each tensor to be dense, and laid out as their input is. Returns
  /// whether a buffer had to stay as it was for that.
  bool part_norms_from_others() {
    bool has_changed = false;
    for (const auto& stage : program_.stages) {
      const TracedCall call(trace_, *stage.call);
      if (!call.name().starts_with("native_group_norm")) continue;
      const std::vector<const View*> images{
          call.view(0), call.name().ends_with("backward") ? call.view(1) : call.view(0)};
      const auto moves = [&](const View* view) {
        return view != nullptr && view->sizes.size() == 4 && view->is_contiguous() &&
               images_.contains(view->buffer) &&
               images_.at(view->buffer).channels == view->sizes[1];
      };
      const auto is_last = [&](const View* view) {
        return moves(view) || (view != nullptr && view->sizes.size() == 4 &&
                               !images_.contains(view->buffer) && view->has_channels_last());
      };
      if (std::ranges::all_of(images, is_last)) continue;
      for (const auto* view : images)
        has_changed |= view != nullptr && images_.erase(view->buffer) > 0;
    }
    return has_changed;
  }

  /// The same elements of a buffer [N, C, pixels] that has become [N, pixels, C]. Nothing where one
  /// dimension runs over both channels and pixels.
  static std::optional<View> moved(View view, Image image) {
    const auto whole = image.channels * image.pixels;
    const auto channel = view.offset % whole / image.pixels, pixel = view.offset % image.pixels;
    auto last_channel = channel, last_pixel = pixel;
    for (std::size_t i = 0; i < view.sizes.size(); ++i) {
      auto& stride = view.strides[i];
      if (view.sizes[i] == 1 && view.sizes.size() == 4 && i == 1) {
        stride = 1;  // by which LibTorch knows the layout
      } else if (stride % whole == 0) {
        continue;
      } else if (stride % image.pixels == 0) {
        last_channel += (view.sizes[i] - 1) * (stride /= image.pixels);
      } else {
        last_pixel += (view.sizes[i] - 1) * stride;
        stride *= image.channels;
      }
    }
    view.offset = view.offset / whole * whole + pixel * image.channels + channel;
    return last_channel < image.channels && last_pixel < image.pixels ? std::optional(view)
                                                                      : std::nullopt;
  }

  /// Gives a convolution or a pool a copy of each image that has its channels first, such as the
  /// batch. Returns the slots of a pool's new and old result, where that must be copied too.
  std::optional<std::pair<Slot, Slot>> copy_other_images(Stage& stage) {
    const TracedCall call(trace_, *stage.call);
    const auto name = call.name();
    const bool is_pool = name.starts_with("max_pool2d_with_indices"),
               is_backward = name.ends_with("backward");
    if (!is_pool && name != "convolution" && name != "convolution_backward") return std::nullopt;
    const auto is_last = [&](Slot slot) { return trace_.views[slot].strides[1] == 1; };
    auto node = *stage.call;
    const auto images = std::span(node.inputs).first(is_backward ? 2 : 1);
    const auto is_image = [&](const Operand& input) {
      return input.has_slot() && trace_.views[input.slot].sizes.size() == 4 &&
             trace_.views[input.slot].numel() > 0;
    };
    if (!std::ranges::all_of(images, is_image) || (is_pool && !is_last(images.back().slot)))
      return std::nullopt;
    for (auto& input : images)
      input.slot = is_last(input.slot) ? input.slot : copy_of(input.slot, stage.position);
    std::optional<std::pair<Slot, Slot>> after;
    if (is_pool && !is_backward && node.outputs[0] != Trace::no_slot && !is_last(node.outputs[0])) {
      after = {new_image_like(node.outputs[0]), node.outputs[0]};
      node.outputs[0] = after->first;
    }
    stage = program_.stage_of(program_.added.emplace_back(std::move(node)), stage.position);
    return after;
  }

  Slot new_image_like(Slot slot) {
    const auto view = trace_.views[slot];
    program_.buffers.push_back({Buffer::Kind::made, static_cast<std::size_t>(view.numel()) *
                                                        c10::elementSize(view.dtype)});
    const auto strides = c10::get_channels_last_strides_2d(c10::IntArrayRef(view.sizes));
    trace_.views.push_back({program_.buffers.size() - 1, view.dtype, 0, view.sizes,
                            c10::DimVector(c10::IntArrayRef(strides))});
    return trace_.graph.new_slot();
  }

  void add_copy(Slot from, Slot to, std::size_t position) {
    static const auto clone = c10::Dispatcher::singleton().findSchemaOrThrow("aten::clone", "");
    const auto layout = trace_.views[to].strides[1] == 1 ? at::MemoryFormat::ChannelsLast
                                                         : at::MemoryFormat::Contiguous;
    program_.stages.push_back(program_.stage_of(
        program_.added.emplace_back(Node{clone, {Operand::in(from), Operand::of(layout)}, {to}}),
        position));
  }

  Slot copy_of(Slot slot, std::size_t position) {
    for (const auto& [original, copy] : copies_) {
      if (trace_.views[original] == trace_.views[slot]) return copy;
    }
    add_copy(slot, copies_[slot] = new_image_like(slot), position);
    return copies_[slot];
  }

  Program& program_;
  Trace& trace_;
  /// The rows and the pixels of what goes into or comes out of a convolution.
  std::set<std::array<std::int64_t, 2>> sides_;
  /// The buffers that are to change.
  std::map<std::size_t, Image> images_;
  std::map<Slot, Slot> copies_;
};

inline void put_channels_last(Program& program) { ChannelsLast(program).apply(); }

}}}  // namespace torchloop::v1::detail
