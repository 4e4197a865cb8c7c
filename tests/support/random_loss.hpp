#pragma once

#include <torch/torch.h>

#include <functional>
#include <random>
#include <torchloop/torchloop.hpp>

namespace testing {

/// A loss with random options, batches with random padding, and what one plain LibTorch pass over
/// all of them gives. All is in double.
class RandomLoss {
 public:
  using Tensor = torch::Tensor;
  using Step = std::function<void(torchloop::Step&, torchloop::Batch)>;

  /// With `alike`, all batches but the last have one shape, as those of a `Loader` have.
  RandomLoss(unsigned seed, bool alike) : random_(seed), kind_(seed % 7) {
    torch::manual_seed(seed);
    model = torch::nn::Sequential{torch::nn::Conv1d(4, classes, 1)};
    if (kind_ == 1) model->push_back(torch::nn::LogSoftmax(1));
    model->to(torch::kDouble);
    choose_loss();
    const auto rows = draw(1, 6), length = draw(1, 5);
    for (auto left = draw(1, 4); left > 0; --left) {
      batches.push_back(alike ? batch(left > 1 ? rows : draw(1, rows), length)
                              : batch(draw(1, 6), draw(1, 5)));
    }
    pass_over_whole();
  }

  /// A number from `low` to `high`.
  std::int64_t draw(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random_() % static_cast<unsigned>(high - low + 1));
  }

  /// Registers the model, with SGD at rate 1, and returns its `supervised` step.
  Step step(const torchloop::Runtime& rt) const {
    const auto net = rt.model("net", model);
    return make_step_(net, rt.optimizer<torchloop::SGD>("opt", net, {.lr = 1}));
  }

  /// The largest difference from the plain pass, after one update on all batches.
  double error(const torchloop::History& history) const {
    std::vector<Tensor> errors;
    errors.reserve(updated_.size() + 2);
    for (std::size_t i = 0; i < updated_.size(); ++i)
      errors.push_back((model->parameters()[i].cpu() - updated_[i]).flatten());
    errors.push_back(torch::full({1}, history.last("train/loss") - loss_, torch::kDouble));
    errors.push_back(torch::full({1}, history.last("train/metric") - metric_, torch::kDouble));
    return torch::cat(errors).abs().max().item<double>();
  }

  double loss() const { return loss_; }

  torch::nn::Sequential model;
  std::vector<torchloop::Batch> batches;

 private:
  using Net = torchloop::Model<torch::nn::SequentialImpl>;
  static constexpr std::int64_t classes = 3;

  bool classifies() const { return kind_ <= 1 || kind_ == 5; }

  template <class Loss, class Plain>
  void use(Loss loss, Plain plain) {
    plain_ = plain;
    make_step_ = [loss, by_class = classifies()](const Net& net,
                                                 const torchloop::Optimizer& opt) -> Step {
      if (by_class)
        return torchloop::supervised(net, opt, loss,
                                     torchloop::named("metric", torchloop::accuracy));
      return torchloop::supervised(net, opt, loss, torchloop::named("metric", torchloop::mae));
    };
  }

  template <class Module, class Options>
  void use_module(Options options) {
    summed_ = draw(0, 3) == 0;
    if (summed_) options.reduction(torch::kSum);
    use(Module(options), Module(options));
  }

  void choose_loss() {
    namespace nn = torch::nn;
    const auto some_weights = [&](c10::IntArrayRef shape) {
      return draw(0, 1) == 0 ? Tensor() : torch::rand(shape, torch::kDouble) + 0.1;
    };
    const auto class_weights = some_weights({classes});
    if (class_weights.defined() && draw(0, 2) == 0) class_weights[1] = 0;
    if (kind_ <= 1) ignored_ = std::array{-100, 0, 255}.at(static_cast<std::size_t>(draw(0, 2)));
    // Smoothing gives a class of weight 0 a loss, but no part in the divisor.
    const double smoothing = class_weights.defined() && class_weights.min().item<double>() == 0
                                 ? 0
                                 : 0.1 * static_cast<double>(draw(0, 2));
    if (kind_ == 0)
      use_module<nn::CrossEntropyLoss>(nn::CrossEntropyLossOptions()
                                           .weight(class_weights)
                                           .ignore_index(ignored_)
                                           .label_smoothing(smoothing));
    if (kind_ == 1)
      use_module<nn::NLLLoss>(nn::NLLLossOptions().weight(class_weights).ignore_index(ignored_));
    if (kind_ == 2)
      use_module<nn::BCEWithLogitsLoss>(nn::BCEWithLogitsLossOptions()
                                            .weight(some_weights({classes, 1}))
                                            .pos_weight(some_weights({classes, 1})));
    if (kind_ == 3) use_module<nn::MSELoss>(nn::MSELossOptions());
    if (kind_ == 4) use_module<nn::L1Loss>(nn::L1LossOptions());
    if (kind_ == 5) use(torchloop::cross_entropy, nn::CrossEntropyLoss());
    if (kind_ == 6) use(torchloop::mse, nn::MSELoss());
  }

  torchloop::Batch batch(std::int64_t rows, std::int64_t length) {
    const auto input = torch::randn({rows, 4, length}, torch::kDouble);
    if (!classifies()) return {input, torch::rand({rows, classes, length}, torch::kDouble)};
    const double padding = static_cast<double>(draw(0, 4)) / 4;
    const auto target = torch::randint(classes, {rows, length})
                            .masked_fill(torch::rand({rows, length}) < padding, ignored_);
    if (batches.empty()) target[0][0] = 2;  // so that something counts
    return {input, target};
  }

  void pass_over_whole() {
    std::vector<Tensor> inputs, targets;
    double sums = 0, rows = 0;
    const auto as_one_row = [](const Tensor& tensor) {
      return (tensor.dim() == 3 ? tensor.transpose(0, 1).flatten(1) : tensor.flatten())
          .unsqueeze(0);
    };
    for (const auto& [input, target] : batches) {
      inputs.push_back(as_one_row(input));
      targets.push_back(as_one_row(target));
      sums +=
          plain_(model->forward(input), target).item<double>() * static_cast<double>(input.size(0));
      rows += static_cast<double>(input.size(0));
    }
    const auto output = model->forward(torch::cat(inputs, -1)), target = torch::cat(targets, -1);
    const auto loss = plain_(output, target);
    const auto gradients = torch::autograd::grad({loss}, model->parameters());
    for (std::size_t i = 0; i < gradients.size(); ++i)
      updated_.push_back(model->parameters()[i].detach() - gradients[i]);
    // A loss that is a sum is reported for each batch, and the batches count by their rows.
    loss_ = summed_ ? sums / rows : loss.item<double>();
    metric_ =
        (classifies()
             ? (output.argmax(1) == target).masked_select(target != ignored_).to(torch::kDouble)
             : (output - target).abs())
            .mean()
            .item<double>();
  }

  std::mt19937 random_;
  unsigned kind_;
  std::int64_t ignored_ = -100;
  bool summed_ = false;
  std::function<Tensor(const Tensor&, const Tensor&)> plain_;
  std::function<Step(const Net&, const torchloop::Optimizer&)> make_step_;
  std::vector<Tensor> updated_;
  double loss_ = 0, metric_ = 0;
};

}  // namespace testing
