#pragma once

#include <torch/nn.h>

namespace example {

struct CausalBlock : torch::nn::Module {
  explicit CausalBlock(std::int64_t width)
      : norm(register_module("norm", torch::nn::LayerNorm(std::vector{width}))),
        qkv(register_module("qkv", torch::nn::Linear(width, 3 * width))),
        mix(register_module("mix", torch::nn::Linear(width, width))),
        mlp(register_module(
            "mlp", torch::nn::Sequential{torch::nn::LayerNorm(std::vector{width}),
                                         torch::nn::Linear(width, 4 * width), torch::nn::GELU(),
                                         torch::nn::Linear(4 * width, width)})) {}

  torch::Tensor forward(const torch::Tensor& x) {
    const auto heads = qkv(norm(x)).unflatten(2, {3, 4, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const auto attended = torch::scaled_dot_product_attention(heads[0], heads[1], heads[2], {}, 0,
                                                              /*is_causal=*/true);
    const auto h = x + mix(attended.transpose(1, 2).flatten(2));
    return h + mlp->forward(h);
  }

  torch::nn::LayerNorm norm;
  torch::nn::Linear qkv, mix;
  torch::nn::Sequential mlp;
};

/// Maps bytes [N, T] to scores [N, T, 256] for each next byte.
struct ByteTransformer : torch::nn::Module {
  explicit ByteTransformer(std::int64_t context, std::int64_t width = 96)
      : embedding(register_module("embedding", torch::nn::Embedding(256, width))),
        positions(register_parameter("positions", torch::randn({context, width}))),
        layers(register_module("layers",
                               torch::nn::Sequential{CausalBlock(width), CausalBlock(width),
                                                     torch::nn::LayerNorm(std::vector{width}),
                                                     torch::nn::Linear(width, 256)})) {}

  torch::Tensor forward(const torch::Tensor& bytes) {
    return layers->forward(embedding(bytes) + positions.slice(0, 0, bytes.size(1)));
  }

  torch::nn::Embedding embedding;
  torch::Tensor positions;
  torch::nn::Sequential layers;
};

}  // namespace example
