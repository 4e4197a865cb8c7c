#pragma once

#include <ATen/ops/batch_norm_compositeimplicitautograd_dispatch.h>
#include <torch/library.h>
#include <torch/types.h>

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

namespace torchloop { inline namespace v1 { namespace detail {

/// The arguments of `torch::batch_norm`. Those that a layer lacks are undefined.
struct BatchNormCall {
  torch::Tensor input, weight, bias, running_mean, running_var;
  bool training;
  double momentum, eps;
};

/// While it lives, it computes the calls of `torch::batch_norm` that are given one tensor as their
/// weight or running mean. A module's members cannot be replaced from outside it, but this reaches
/// LibTorch's layers, exported ones and TorchScript's alike.
class BatchNormOverride {
 public:
  /// It may return an undefined tensor, and LibTorch then computes the call.
  using Function = std::function<torch::Tensor(const BatchNormCall&)>;

  BatchNormOverride(torch::Tensor tensor, Function function) : tensor_(std::move(tensor)) {
    static const auto registered = [] {
      torch::Library library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
      // Under the key for all devices, LibTorch's own kernel would come first.
      using Key = c10::DispatchKey;
      for (const auto key : {Key::AutogradCPU, Key::AutogradCUDA, Key::AutogradMPS,
                             Key::AutogradXPU, Key::AutogradPrivateUse1})
        library.impl("batch_norm", torch::dispatch(key, TORCH_FN(kernel)));
      return library;
    }();
    const std::scoped_lock lock(table().mutex);
    table().functions[tensor_.unsafeGetTensorImpl()] = std::move(function);
  }

  ~BatchNormOverride() {
    const std::scoped_lock lock(table().mutex);
    table().functions.erase(tensor_.unsafeGetTensorImpl());
  }

  BatchNormOverride(const BatchNormOverride&) = delete;
  BatchNormOverride& operator=(const BatchNormOverride&) = delete;

  /// Empty where the call is LibTorch's.
  static Function find(const torch::Tensor& weight, const torch::Tensor& running_mean) {
    const std::scoped_lock lock(table().mutex);
    const auto found = table().functions.find(
        (running_mean.defined() ? running_mean : weight).unsafeGetTensorImpl());
    return found == table().functions.end() ? nullptr : found->second;
  }

 private:
  using Optional = std::optional<torch::Tensor>;

  struct Table {
    std::mutex mutex;
    std::unordered_map<const void*, Function> functions;
  };

  static Table& table() {
    static auto* const one = new Table;  // never freed, since a static runtime may outlive it
    return *one;
  }

  static torch::Tensor kernel(const torch::Tensor& input, const Optional& weight,
                              const Optional& bias, const Optional& running_mean,
                              const Optional& running_var, bool training, double momentum,
                              double eps, bool cudnn_enabled) {
    const torch::Tensor none;
    const BatchNormCall call{input,
                             weight.value_or(none),
                             bias.value_or(none),
                             running_mean.value_or(none),
                             running_var.value_or(none),
                             training,
                             momentum,
                             eps};
    const auto function = find(call.weight, call.running_mean);
    if (auto output = function ? function(call) : none; output.defined()) return output;
    return at::compositeimplicitautograd::batch_norm(input, weight, bias, running_mean, running_var,
                                                     training, momentum, eps, cudnn_enabled);
  }

  torch::Tensor tensor_;
};

}}}  // namespace torchloop::v1::detail
