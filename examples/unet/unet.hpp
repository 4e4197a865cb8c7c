#pragma once

#include <torch/nn.h>

#include <cmath>
#include <vector>

// A U-Net that computes what diffusers' UNet2DModel does, under the same parameter names, for one
// layer a block, channels (32, 64), and attention in the second block down and the second up.

namespace example {

namespace unet {

namespace nn = torch::nn;

inline constexpr std::int64_t time_width = 128;

inline nn::Conv2d conv(std::int64_t inputs, std::int64_t outputs, std::int64_t stride = 1) {
  return nn::Conv2d(nn::Conv2dOptions(inputs, outputs, 3).stride(stride).padding(1));
}

struct Residual : nn::Module {
  Residual(std::int64_t inputs, std::int64_t outputs)
      : norm1(register_module("norm1", nn::GroupNorm(32, inputs))),
        conv1(register_module("conv1", conv(inputs, outputs))),
        time(register_module("time_emb_proj", nn::Linear(time_width, outputs))),
        norm2(register_module("norm2", nn::GroupNorm(32, outputs))),
        conv2(register_module("conv2", conv(outputs, outputs))) {
    if (inputs != outputs) {
      shortcut = register_module("conv_shortcut", nn::Conv2d(inputs, outputs, 1));
    }
  }

  torch::Tensor forward(const torch::Tensor& x, const torch::Tensor& embedding) {
    const auto h = conv1(torch::silu(norm1(x))) + time(embedding).unsqueeze(2).unsqueeze(3);
    return (shortcut ? shortcut(x) : x) + conv2(torch::silu(norm2(h)));
  }

  nn::GroupNorm norm1;
  nn::Conv2d conv1;
  nn::Linear time;
  nn::GroupNorm norm2;
  nn::Conv2d conv2;
  nn::Conv2d shortcut = nullptr;
};

struct Attention : nn::Module {
  explicit Attention(std::int64_t width)
      : norm(register_module("group_norm", nn::GroupNorm(32, width))),
        query(register_module("to_q", nn::Linear(width, width))),
        key(register_module("to_k", nn::Linear(width, width))),
        value(register_module("to_v", nn::Linear(width, width))),
        out(register_module("to_out", nn::Sequential(nn::Linear(width, width)))) {}

  torch::Tensor forward(const torch::Tensor& x) {
    const auto pixels = norm(x).flatten(2).transpose(1, 2).contiguous();
    const auto heads = [&](nn::Linear& linear) {
      return linear(pixels).unflatten(2, {-1, 8}).transpose(1, 2);
    };
    const auto mixed = torch::scaled_dot_product_attention(heads(query), heads(key), heads(value));
    return x + out->forward(mixed.transpose(1, 2).flatten(2)).transpose(1, 2).reshape(x.sizes());
  }

  nn::GroupNorm norm;
  nn::Linear query, key, value;
  nn::Sequential out;
};

/// Registers `module` under a dotted path, and makes the modules on the way.
template <class Module>
std::shared_ptr<Module> place(nn::Module& parent, const std::string& path,
                              std::shared_ptr<Module> module) {
  const auto dot = path.find('.');
  if (dot == std::string::npos) return parent.register_module(path, std::move(module));
  const auto name = path.substr(0, dot);
  if (!parent.named_children().contains(name)) {
    parent.register_module(name, std::make_shared<nn::Module>());
  }
  return place(*parent.named_children()[name], path.substr(dot + 1), std::move(module));
}

}  // namespace unet

class UNetImpl : public torch::nn::Module {
 public:
  torch::Tensor forward(const torch::Tensor& images, const torch::Tensor& timesteps) {
    const auto frequencies =
        torch::exp(torch::arange(16, images.options()) * (-std::log(10000.) / 16));
    const auto angles = timesteps.unsqueeze(1) * frequencies;
    const auto time =
        torch::silu(time2_(torch::silu(time1_(torch::cat({angles.cos(), angles.sin()}, 1)))));

    const auto skip0 = in_(images);
    const auto skip1 = down0_->forward(skip0, time);
    const auto skip2 = shrink_(skip1);
    const auto skip3 = down1_attention_->forward(down1_->forward(skip2, time));
    auto h = mid1_->forward(mid_attention_->forward(mid0_->forward(skip3, time)), time);
    h = up00_->forward(torch::cat({h, skip3}, 1), time);
    h = up01_->forward(torch::cat({h, skip2}, 1), time);
    h = grow_(torch::upsample_nearest2d(h, skip1.sizes().slice(2)));
    h = up10_attention_->forward(up10_->forward(torch::cat({h, skip1}, 1), time));
    h = up11_attention_->forward(up11_->forward(torch::cat({h, skip0}, 1), time));
    return out_(torch::silu(out_norm_(h)));
  }

 private:
  using Residual = std::shared_ptr<unet::Residual>;
  using Attention = std::shared_ptr<unet::Attention>;

  template <class Holder>
  Holder add(const std::string& path, const Holder& holder) {
    return unet::place(*this, path, holder.ptr());
  }
  Residual residual(const std::string& path, std::int64_t inputs, std::int64_t outputs) {
    return unet::place(*this, path, std::make_shared<unet::Residual>(inputs, outputs));
  }
  Attention attention(const std::string& path, std::int64_t width) {
    return unet::place(*this, path, std::make_shared<unet::Attention>(width));
  }

  torch::nn::Conv2d in_ = add("conv_in", unet::conv(3, 32));
  torch::nn::Linear time1_ =
      add("time_embedding.linear_1", torch::nn::Linear(32, unet::time_width));
  torch::nn::Linear time2_ =
      add("time_embedding.linear_2", torch::nn::Linear(unet::time_width, unet::time_width));
  Residual down0_ = residual("down_blocks.0.resnets.0", 32, 32);
  torch::nn::Conv2d shrink_ = add("down_blocks.0.downsamplers.0.conv", unet::conv(32, 32, 2));
  Residual down1_ = residual("down_blocks.1.resnets.0", 32, 64);
  Attention down1_attention_ = attention("down_blocks.1.attentions.0", 64);
  Residual mid0_ = residual("mid_block.resnets.0", 64, 64);
  Attention mid_attention_ = attention("mid_block.attentions.0", 64);
  Residual mid1_ = residual("mid_block.resnets.1", 64, 64);
  Residual up00_ = residual("up_blocks.0.resnets.0", 128, 64);
  Residual up01_ = residual("up_blocks.0.resnets.1", 96, 64);
  torch::nn::Conv2d grow_ = add("up_blocks.0.upsamplers.0.conv", unet::conv(64, 64));
  Residual up10_ = residual("up_blocks.1.resnets.0", 96, 32);
  Attention up10_attention_ = attention("up_blocks.1.attentions.0", 32);
  Residual up11_ = residual("up_blocks.1.resnets.1", 64, 32);
  Attention up11_attention_ = attention("up_blocks.1.attentions.1", 32);
  torch::nn::GroupNorm out_norm_ = add("conv_norm_out", torch::nn::GroupNorm(32, 32));
  torch::nn::Conv2d out_ = add("conv_out", unet::conv(32, 3));
};
TORCH_MODULE(UNet);

/// What a diffusion model trains on.
struct Denoising {
  torch::Tensor images, timesteps, noise;
  auto tensors() { return std::tie(images, timesteps, noise); }
};

inline Denoising random_denoising(std::int64_t samples) {
  return {torch::randn({samples, 3, 32, 32}), torch::randint(1000, {samples}),
          torch::randn({samples, 3, 32, 32})};
}

}  // namespace example
