#pragma once

// The names that the docs' snippets use without declaring them.

#include <torch/torch.h>

#include <torchloop/torchloop.hpp>

#pragma GCC diagnostic ignored "-Wshadow"
#pragma GCC diagnostic ignored "-Wunused"
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"

namespace tl = torchloop;
using namespace torch;  // as users do

struct MlpImpl : nn::Module {
  Tensor forward(const Tensor& input);
  nn::Linear body = nullptr, head = nullptr;
};
TORCH_MODULE(Mlp);

extern Tensor x, y, vx, vy, ids, mask;
extern Mlp model;
extern tl::Runtime rt;
extern tl::Model<MlpImpl> net;
extern tl::Optimizer opt;
extern tl::Loader<tl::TensorSource<tl::Batch>> train, valid;
extern tl::Trainer<> trainer;
tl::Batch next_batch();
Tensor token_loss(const Tensor& scores, const Tensor& tokens, const Tensor& counted);
