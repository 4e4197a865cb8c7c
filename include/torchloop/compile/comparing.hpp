#pragma once

#include <map>
#include <optional>
#include <string>
#include <torchloop/compile/trace.hpp>
#include <torchloop/core/text.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// The first thing that `now` does otherwise than `before`, in words, or nothing.
inline std::string difference(const Trace& before, const Trace& now) {
  const auto [old_line, new_line] = std::ranges::mismatch(before.lines, now.lines);
  if (old_line != before.lines.end() || new_line != now.lines.end()) {
    return text_of("it ran\n  ", old_line == before.lines.end() ? "nothing more" : *old_line,
                   "\nand in that place now runs\n  ",
                   new_line == now.lines.end() ? "nothing more" : *new_line);
  }
  for (std::size_t i = 0; i < now.graph.nodes.size(); ++i) {
    std::optional<std::size_t> other;
    now.for_each_use(now.graph.nodes[i], [&](const View& view, bool) {
      const auto &first = before.buffers[view.buffer], &second = now.buffers[view.buffer];
      const bool same = first.kind == second.kind &&
                        (first.kind == Buffer::Kind::constant
                             ? bytes_in(first.storage).equal(bytes_in(second.storage))
                             : first.kind != Buffer::Kind::external ||
                                   first.storage.is_alias_of(second.storage) ||
                                   (!first.storage.device().is_cpu() &&
                                    first.storage.data() == second.storage.data()));
      if (!same) other = view.buffer;
    });
    if (other)
      return text_of(
          "it runs\n  ", now.lines[i], "\nwith another tensor as %", *other,
          ": one that was assigned anew, or filled with other values from outside LibTorch");
  }
  return {};
}

/// How each of a trace's results was last written.
inline std::map<std::size_t, View> views_of_results(const Trace& trace) {
  std::map<std::size_t, View> views;
  for (const auto& node : trace.graph.nodes) {
    trace.for_each_use(node, [&](const View& view, bool is_written) {
      if (is_written && trace.buffers[view.buffer].is_result)
        views.insert_or_assign(view.buffer, view);
    });
  }
  return views;
}

/// Views so small that arithmetic on one takes no memory to speak of.
inline std::vector<torch::Tensor> in_pieces(const torch::Tensor& tensor) {
  if (tensor.dim() == 0) return {tensor};
  const auto sizes = tensor.sizes();
  return tensor.chunk(1 + tensor.numel() / 16384, std::ranges::max_element(sizes) - sizes.begin());
}

/// Within a `tolerance` of each expected tensor's largest finite element.
inline bool are_close(const std::vector<torch::Tensor>& found,
                      const std::vector<torch::Tensor>& expected, double tolerance) {
  return std::ranges::equal(found, expected, [&](const torch::Tensor& a, const torch::Tensor& b) {
    if (b.numel() == 0 || !(b.is_floating_point() || b.is_complex())) return a.equal(b);
    const auto found_pieces = in_pieces(a), expected_pieces = in_pieces(b);
    double largest = 0;
    for (const auto& piece : expected_pieces)
      largest = std::max(largest, piece.abs().nan_to_num_(0, 0, 0).max().item<double>());
    return std::ranges::equal(found_pieces, expected_pieces, [&](const auto& x, const auto& y) {
      return at::allclose(x, y, 0, tolerance * largest, /*equal_nan=*/true);
    });
  });
}

}}}  // namespace torchloop::v1::detail
