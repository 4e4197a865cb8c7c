#pragma once

#include <torch/torch.h>

namespace testing {

/// Activation checkpointing as people write it: the backward pass runs the block again, and calls
/// `backward`. The graph shows none of the block's parameters.
struct Recompute : torch::autograd::Function<Recompute> {
  static torch::Tensor forward(torch::autograd::AutogradContext* context,
                               const torch::Tensor& input, torch::nn::LinearImpl* block) {
    context->save_for_backward({input});
    context->saved_data["block"] = reinterpret_cast<std::int64_t>(block);
    return block->forward(input).tanh();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::AutoGradMode with_gradients(true);
    const auto input = context->get_saved_variables()[0].detach().requires_grad_();
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a context holds numbers and tensors only
    reinterpret_cast<torch::nn::LinearImpl*>(context->saved_data["block"].toInt())
        ->forward(input)
        .tanh()
        .backward(gradients[0]);
    return {input.grad(), {}};
  }
};

/// One block, used three times: recomputed before any parameter, plainly if `also_plain`, and
/// recomputed.
struct Recomputing : torch::nn::Module {
  explicit Recomputing(bool plain) : also_plain(plain) { to(torch::kDouble); }

  torch::Tensor forward(const torch::Tensor& input) {
    auto hidden = Recompute::apply(input.detach().requires_grad_(), block.get());
    if (also_plain) hidden = block(hidden);
    return head(Recompute::apply(hidden, block.get()));
  }

  bool also_plain;
  torch::nn::Linear block = register_module("block", torch::nn::Linear(4, 4));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(4, 3));
};

}  // namespace testing
