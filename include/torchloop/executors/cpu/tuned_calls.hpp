#pragma once

#include <torchloop/compile/trace.hpp>
#include <torchloop/executors/cpu/lane_targets.hpp>
#include <torchloop/executors/cpu/threads.hpp>
#include <torchloop/hooks/tuned_products.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// LibTorch's attention for the CPU, on the lane kernels.
class NarrowAttention {
 public:
  /// Its arguments from `query` on are the query, the key and the value; those from `options` on
  /// are the dropout, whether it is causal, and the mask.
  static bool suits(const Node& node, const Trace& trace, std::size_t query, std::size_t options) {
    const auto view = [&](std::size_t i) { return trace.views[node.inputs[query + i].slot]; };
    const auto& mask = node.inputs[options + 2];
    return node.inputs[options].constant.toDouble() == 0 &&
           !node.inputs[options + 1].constant.toBool() && mask.kind == Operand::Kind::constant &&
           view(0).dtype == at::kFloat && view(0).numel() > 0 && view(1).numel() > 0 &&
           view(1).sizes == view(2).sizes && view(0).sizes[0] == view(1).sizes[0] &&
           view(0).sizes[1] == view(1).sizes[1] && view(0).sizes[3] <= 16 &&
           view(1).sizes[2] <= 4096;
  }

  static void forward(torch::jit::Stack& stack) {
    const auto& query = stack[0].toTensor();
    const auto output = at::empty_like(query),
               log_sums = at::empty({query.size(0), query.size(2), query.size(1)}, at::kFloat)
                              .transpose(1, 2);
    for_each_head(lane_kernels(at::kFloat).attend, stack[6],
                  {query, stack[1].toTensor(), stack[2].toTensor(), output, log_sums});
    stack = {output, log_sums};
  }

  static void backward(torch::jit::Stack& stack) {
    std::vector<torch::Tensor> tensors;
    for (const std::size_t i : {1U, 2U, 3U, 4U, 5U, 0U}) tensors.push_back(stack[i].toTensor());
    for (std::size_t i = 0; i < 3; ++i) tensors.push_back(at::empty_like(tensors[i]));
    for_each_head(lane_kernels(at::kFloat).attend_backward, stack[9], tensors);
    stack = {tensors[6], tensors[7], tensors[8]};
  }

 private:
  /// The tensors are in the order of a head's matrices.
  static void for_each_head(void (*kernel)(const AttentionHead&), const c10::IValue& scale,
                            const std::vector<torch::Tensor>& tensors) {
    const auto heads = tensors[0].size(1), width = tensors[0].size(3);
    const auto factor =
        static_cast<float>(scale.isNone() ? 1 / std::sqrt(width) : scale.toDouble());
    ThreadedWork(tensors[0].size(0) * heads).run([&](std::int64_t number) {
      const MaskedTraps masked;
      const auto matrix = [&](std::size_t i) -> AttentionHead::Matrix {
        if (i >= tensors.size()) return {};
        const auto& all = tensors[i];
        return {
            all.data_ptr<float>() + number / heads * all.stride(0) + number % heads * all.stride(1),
            all.stride(2), all.stride(-1)};
      };
      kernel({tensors[0].size(2), tensors[1].size(2), width, factor, matrix(0), matrix(1),
              matrix(2), matrix(3), matrix(4), matrix(5), matrix(6), matrix(7), matrix(8)});
    });
  }
};

/// What does a call faster than LibTorch's kernel, or null. It needs no `tune_cpu_kernels`.
inline Function tuned_function(const Node& node, const Trace& trace) {
  using torch::jit::Stack;
  static constexpr c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
  const auto& name = node.op()->schema().name();
  if (!node.op()->schema().overload_name().empty()) return nullptr;
  if (name == "aten::mm")
    return [](Stack& s) { s = {CpuProducts::mm(cpu, s[0].toTensor(), s[1].toTensor())}; };
  if (name == "aten::addmm") {
    return [](Stack& s) {
      s = {CpuProducts::addmm(cpu, s[0].toTensor(), s[1].toTensor(), s[2].toTensor(),
                              s[3].toScalar(), s[4].toScalar())};
    };
  }
  const std::string attention = "aten::_scaled_dot_product_flash_attention_for_cpu";
  if (name == attention && NarrowAttention::suits(node, trace, 0, 3))
    return NarrowAttention::forward;
  return name == attention + "_backward" && NarrowAttention::suits(node, trace, 1, 6)
             ? NarrowAttention::backward
             : nullptr;
}

}}}  // namespace torchloop::v1::detail
