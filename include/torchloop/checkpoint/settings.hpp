#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/dropout.h>

#include <map>
#include <memory>
#include <string>
#include <torchloop/checkpoint/saved_optimizer.hpp>
#include <vector>

// A setting is a number that steers training and is no weight: whether a parameter is frozen, a
// module's mode, an optimizer's option.

namespace torchloop { inline namespace v1 { namespace detail {

using Settings = std::map<std::string, double>;

/// Gets a setting's name and value, and returns the value that it is to have.
using SettingVisitor = c10::function_ref<double(const std::string&, double)>;

inline void visit_frozen(const std::string& name, const torch::Tensor& parameter,
                         SettingVisitor visit) {
  const bool trainable = visit("trainable/" + name, parameter.requires_grad()) != 0;
  if (trainable != parameter.requires_grad()) parameter.requires_grad_(trainable);
}

template <class... Layers>
void visit_layer_options(const std::string& path, torch::nn::Module& module, SettingVisitor visit) {
  const auto one = [&](auto* layer) {
    if (layer == nullptr) return;
    if constexpr (requires { layer->options.p(); }) {
      layer->options.p(visit("dropout/" + path, layer->options.p()));
    } else if (auto& momentum = layer->options.momentum()) {
      momentum = visit("momentum/" + path, *momentum);
    }
  };
  (one(dynamic_cast<Layers*>(&module)), ...);
}

/// `path` is "MODEL/" and the submodule's name with a dot, if it is one.
inline void visit_module(const std::string& path, torch::nn::Module& module, SettingVisitor visit) {
  namespace nn = torch::nn;
  // Before the children's, since `train` also sets those.
  const bool training = visit("training/" + path, module.is_training()) != 0;
  if (training != module.is_training()) module.train(training);
  visit_layer_options<nn::DropoutImpl, nn::Dropout2dImpl, nn::Dropout3dImpl, nn::BatchNorm1dImpl,
                      nn::BatchNorm2dImpl, nn::BatchNorm3dImpl>(path, module, visit);
  for (const auto& item : module.named_parameters(/*recurse=*/false)) {
    visit_frozen(path + item.key(), item.value(), visit);
  }
  for (const auto& child : module.named_children()) {
    visit_module(path + child.key() + '.', *child.value(), visit);
  }
}

inline void visit_optimizer(Updater& updater, SettingVisitor visit) {
  const auto path = "optimizer/" + updater.name + '/';
  auto& optimizer = *updater.optimizer;
  updater.descent.clipping.max_norm = visit(path + "clip_norm", updater.descent.clipping.max_norm);
  updater.descent.clipping.max_value =
      visit(path + "clip_value", updater.descent.clipping.max_value);
  const auto parameters = named_parameters_of(updater);
  visit(path + "parameters", static_cast<double>(parameters.size()));  // which cannot be set
  for (const auto& [name, parameter] : loose_among(parameters)) {
    visit_frozen(path + name, parameter, visit);
  }
  updater.descent.rates.notice_changes(optimizer);
  for (std::size_t i = 0; i < optimizer.param_groups().size(); ++i) {
    const auto group = path + std::to_string(i) + '/';
    updater.descent.rates.base[i] = visit(group + "lr", updater.descent.rates.base[i]);
    for_each_stock_option(
        optimizer.param_groups()[i].options(), [&]<class T>(const char* name, T& option) {
          option = static_cast<T>(visit(group + name, static_cast<double>(option)));
        });
  }
}

inline void visit_settings(const Replica& replica,
                           const std::vector<std::shared_ptr<Updater>>& optimizers,
                           SettingVisitor visit) {
  for (const auto& [name, module] : replica.models) visit_module(name + '/', *module, visit);
  for (const auto& updater : optimizers) visit_optimizer(*updater, visit);
}

}}}  // namespace torchloop::v1::detail
