#include <torchloop/exported.hpp>

#include "tests/support/testing.hpp"

namespace testing { namespace {

/// A layer, and then a function of its output.
struct LayerThen : nn::Module {
  explicit LayerThen(std::function<Tensor(const Tensor&)> given) : rest(std::move(given)) {}
  Tensor forward(const Tensor& x) { return rest(layer(x)); }

  nn::Linear layer = register_module("layer", nn::Linear(4, 6));
  std::function<Tensor(const Tensor&)> rest;
};

TEST_CASE("a saved model gives the module's outputs at sizes that were never traced") {
  using Part = std::function<Tensor(const Tensor&)>;
  const std::vector<Part> parts{
      [](const Tensor& h) {
        return h.reshape({h.size(0) * h.size(1), 6}).softmax(1).view(h.sizes());
      },
      [](const Tensor& h) { return h + torch::arange(h.size(1)).unsqueeze(1); },
      [](const Tensor& h) { return h / static_cast<double>(h.size(1)); },
      [](const Tensor& h) {
        return torch::cat({h.slice(1, h.size(1) / 2), h.slice(1, 0, h.size(1) / 2)}, 1);
      },
      [](const Tensor& h) {
        return h * torch::tensor(std::vector<float>{1, 2, 3, 4, 5, 6}) + torch::tensor({0.5});
      },
      [](const Tensor& h) {
        auto padded = torch::zeros({h.size(0), 2 * h.size(1) + 1, 6});
        padded.slice(1, 1, h.size(1) + 1).copy_(h);
        return padded.slice(1, 0, h.size(1));
      },
      [](const Tensor& h) { return h.transpose(1, 2).contiguous().cumsum(2).transpose(1, 2); },
      [](const Tensor& h) {
        return h.masked_fill(h < 0, -INFINITY).clamp_min(-2).to(torch::kDouble).to(torch::kFloat);
      },
      [](const Tensor& h) { return h - std::get<0>(h.max(1, true)) * h.chunk(6, 2)[3]; },
      [](const Tensor& h) { return h.index({"...", torch::arange(6).flip(0)}).data().relu(); }};
  const auto seed = GENERATE(range(0U, 10U));
  std::mt19937 random(seed);
  const std::array chosen{parts[seed], parts[random() % parts.size()],
                          parts[random() % parts.size()]};
  LayerThen model([&](const Tensor& h) { return chosen[2](chosen[1](chosen[0](h))); });
  const Folder folder;
  tl::save_model(model, {torch::randn({1 + seed % 3, 8, 4})}, folder / "m.pt2",
                 {.varying = {{.dimension = 1}}});
  tl::Exported loaded(folder / "m.pt2");
  CHECK(distance(loaded, model) == 0);
  for (const auto& [rows, length] : {std::pair{1, 1}, {23, 19}, {6, 41}}) {
    const auto x = torch::randn({rows, length, 4});
    CHECK(loaded.forward(x).allclose(model.forward(x), 1e-5, 1e-5));
  }
}

TEST_CASE("a model is saved from an example as long as its table of positions") {
  struct Positioned : nn::Module {
    Tensor forward(const Tensor& x) const {
      return x + table.contiguous().slice(0, 0, x.size(1)) * table.detach().sum();
    }
    Tensor table = register_parameter("table", torch::randn({8, 4}));
  } model;
  const Folder folder;
  tl::save_model(model, {torch::randn({1, 8, 4})}, folder / "m.pt2",
                 {.varying = {{.dimension = 1}}});
  const auto x = torch::randn({3, 5, 4});
  CHECK(tl::Exported(folder / "m.pt2").forward(x).allclose(model.forward(x)));
}

TEST_CASE("LibTorch's attention and recurrent layers are saved, with their batch in dimension 1") {
  struct Sequences : nn::Module {
    std::tuple<Tensor, Tensor> forward(const Tensor& x, const Tensor& state) {
      return recurrent(std::get<0>(attention(x, encoder(x), x.tanh())), state);
    }
    nn::TransformerEncoderLayer encoder =
        register_module("encoder", nn::TransformerEncoderLayer(4, 2));
    nn::MultiheadAttention attention = register_module("attention", nn::MultiheadAttention(4, 2));
    nn::GRU recurrent = register_module("recurrent", nn::GRU(4, 3));
  } model;
  const Folder folder;
  tl::save_model(model, {torch::randn({5, 1, 4}), torch::randn({1, 1, 3})}, folder / "m.pt2",
                 {.varying = {{0, 1, true}, {1, 1, true}, {0, 0}}});
  model.eval();
  const Tensors inputs{torch::randn({12, 7, 4}), torch::randn({1, 7, 3})};
  const auto [states, last] = model.forward(inputs[0], inputs[1]);
  CHECK(distance(tl::Exported(folder / "m.pt2").forward(inputs), {states, last}) < 1e-5);
}

TEST_CASE("saving leaves a model's modes, statistics and the random numbers alone") {
  const tl::Runtime rt({.device = each_device().str()});
  const auto net = rt.model(
      "net", nn::Sequential{nn::Linear(4, 4), nn::BatchNorm1d(4), nn::Dropout(), nn::Linear(4, 2)});
  net->ptr(0)->eval();
  const auto x = torch::randn({5, 4});
  const auto before = weights(*net);
  const auto random = at::detail::getDefaultCPUGenerator().get_state();
  const Folder folder;
  tl::save_model(net, {x}, folder / "m.pt2");
  CHECK(at::detail::getDefaultCPUGenerator().get_state().equal(random));
  CHECK(distance(weights(*net), before) == 0);
  CHECK((net->ptr(2)->is_training() && !net->ptr(0)->is_training()));

  // What was loaded can be saved again, and still trains once a runtime has it.
  const auto loaded = std::make_shared<tl::Exported>(folder / "m.pt2");
  nn::Module around;
  around.register_module("loaded", loaded);
  tl::save_model(loaded, {x}, folder / "again.pt2");
  CHECK(!loaded->is_training());
  rt.model("around", around);
  CHECK(loaded->is_training());
  const auto scope = rt.evaluating();
  CHECK(tl::Exported(folder / "again.pt2")
            .forward(x)
            .allclose(net(x.to(rt.device())).cpu(), 1e-4, 1e-5));
}

TEST_CASE("a model that no graph can hold is refused by name, and the old file stays") {
  const Folder folder;
  write_file(folder / "m.pt2", "old");
  const auto save = [&](const std::function<Tensor(const Tensor&)>& rest,
                        const tl::SaveModelOptions& options = {}) {
    tl::save_model(LayerThen(rest), {torch::randn({4, 4})}, folder / "m.pt2", options);
  };
  CHECK_FAILS(save([](const Tensor& h) { return h.sum().item<float>() > 1e9F ? h : -h; }),
              "on the host, by aten::item");
  CHECK_FAILS(save([](const Tensor& h) { return h.accessor<float, 2>()[0][0] > 1e9F ? h : -h; }),
              "data_ptr or an accessor");
  const auto odd = [](const Tensor& h) { return h.size(0) % 2 == 1 ? h.relu() : h.tanh(); };
  CHECK_FAILS(save(odd), "calls aten::tanh where at [3, 4] it calls aten::relu");
  CHECK_FAILS(save([](const Tensor& h) { return h.size(0) > 1 ? h - h.mean(0) : h; }),
              "branches on a size: at [1, 4]");
  CHECK_FAILS(save([](const Tensor& h) { return h.size(0) > 1000 ? -h : h; }),
              "branches on a size");
  CHECK_FAILS(save([](const Tensor& h) { return h / std::sqrt(h.size(0)); }),
              "the argument other of aten::div");
  CHECK_FAILS(save([](const Tensor& h) { return h.view({24}); }), "at other sizes than 4");
  CHECK_FAILS(save([](const Tensor& h) { return torch::autograd::grad({h.sum()}, {h})[0]; }),
              "with no autograd");
  const auto total = torch::zeros({6});
  CHECK_FAILS(save([&](const Tensor& h) { return h + total.add_(1); }), "aten::add_ changes");
  CHECK(total.sum().item<float>() == 0);
  Tensor last = torch::zeros({6});
  CHECK_FAILS(save([&](const Tensor& h) { return h + (last = last + 1); }), "keeps between calls");
  CHECK(last.isfinite().all().item<bool>());
  CHECK_FAILS(save(odd, {.varying = {{.input = 1}}}), "no dimension 1 of input 1");
  CHECK(read_file(folder / "m.pt2") == "old");
  save(odd, {.batch_varies = false});
  CHECK_FAILS(tl::Exported(folder / "m.pt2").forward(torch::ones({3, 4})), "dimension 0 must be 4");
}

}}  // namespace testing
