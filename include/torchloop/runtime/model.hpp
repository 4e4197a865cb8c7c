#pragma once

#include <functional>
#include <memory>
#include <torchloop/core/access.hpp>
#include <torchloop/core/batch_operations.hpp>
#include <torchloop/core/handles.hpp>
#include <torchloop/device/precision.hpp>
#include <torchloop/runtime/predicting.hpp>
#include <type_traits>

namespace torchloop { inline namespace v1 {

/// Options of `Runtime::model`.
struct ModelOptions {
  /// Lays convolution weights and image inputs out channels-last, which is faster. A forward that
  /// calls `.view` on a convolution's output must then call `.reshape`.
  bool channels_last = false;
  /// With false, checkpoints hold only a checksum of each weight that has not changed since
  /// training began, and callbacks do not copy it. A resumed program must start from the same ones.
  bool save_frozen = true;
  /// With several processes, its BatchNorm layers train on the statistics of the whole group's
  /// batch.
  bool sync_batch_norm = false;
};

namespace detail {

struct ModelState {
  torch::Device device;
  Precision precision;
  ModelOptions options;
  /// Under `sync_batch_norm`: see `SyncedNorms::allow_one_sample`.
  std::function<std::shared_ptr<void>()> allow_one_sample{};
};

/// Turns what `Runtime::model` is given into a shared module. `script.hpp` adds a case.
template <class T>
struct Adopt {
  static auto shared(T given) {
    if constexpr (std::derived_from<T, torch::nn::Module>) {
      return std::make_shared<T>(std::move(given));
    } else if constexpr (requires { given.ptr(); }) {
      return given.ptr();
    } else {
      return std::shared_ptr(std::move(given));
    }
  }
  static constexpr bool possible = ModuleLike<T>;
};

/// Turns LibTorch's error for BatchNorm on one sample into advice. Any other error passes.
inline void explain_one_sample(const c10::Error& error) {
  require(!error.msg().starts_with("Expected more than 1 value per channel when training"),
          "BatchNorm cannot train on one sample, which is all that a batch, a process's share of "
          "it or a slice of that has. "
          "Set the Loader's drop_last, give each process a batch_size of at least 2, and keep "
          "micro_batch at 3 or more");
}

inline torch::Tensor channels_last(const torch::Tensor& tensor) {
  if (tensor.dim() != 4 && tensor.dim() != 5) return tensor;
  return tensor.to(tensor.dim() == 4 ? at::MemoryFormat::ChannelsLast
                                     : at::MemoryFormat::ChannelsLast3d);
}

template <class T>
bool has_one_sample(const T& argument) {
  if constexpr (BatchLike<T> && std::copy_constructible<T>) {
    auto batch = argument;
    return sample_count(batch) == 1;
  } else {
    return false;
  }
}

template <class T>
decltype(auto) laid_out(T&& argument, bool as_channels_last) {
  if constexpr (std::same_as<std::remove_cvref_t<T>, torch::Tensor>) {
    return as_channels_last && argument.defined() ? channels_last(argument)
                                                  : torch::Tensor(argument);
  } else {
    return std::forward<T>(argument);
  }
}

}  // namespace detail

/// A shared handle to a module of a `Runtime`. Made by `Runtime::model`.
template <class Module>
class Model {
 public:
  /// Runs `forward` in the runtime's precision. Outputs in 16 bits come back as fp32, so that a
  /// loss is computed in full precision.
  template <class... Arguments>
  auto operator()(Arguments&&... arguments) const {
    const auto scope = detail::autocast_unless_fp32(state_.device, state_.precision);
    const auto evaluating = detail::Predicting::enter(module_);
    const auto allowed = state_.allow_one_sample && (detail::has_one_sample(arguments) || ...)
                             ? state_.allow_one_sample()
                             : nullptr;
    try {
      using Output =
          decltype(module_->forward(detail::laid_out(std::declval<Arguments>(), false)...));
      const auto forward = [&] {
        return module_->forward(
            detail::laid_out(std::forward<Arguments>(arguments), state_.options.channels_last)...);
      };
      if constexpr (BatchLike<Output>) return finished(forward());
      else return forward();
    } catch (const c10::Error& error) {
      detail::explain_one_sample(error);
      detail::require(!state_.options.channels_last || !error.msg().starts_with("view size is not"),
                      "model: with channels_last, forward cannot call .view on a convolution's "
                      "output. Call .reshape or .flatten there, or turn channels_last off");
      throw;
    }
  }

  /// Reaches the module.
  Module* operator->() const { return module_.get(); }
  /// The module.
  Module& operator*() const { return *module_; }
  /// The module, shared.
  const std::shared_ptr<Module>& ptr() const { return module_; }

 private:
  friend detail::Access;

  Model(std::shared_ptr<Module> module, detail::ModelState state)
      : module_(std::move(module)), state_(std::move(state)) {}

  template <class Output>
  Output finished(Output output) const {
    detail::for_each_tensor(output, [&](torch::Tensor& tensor) {
      if (state_.precision != Precision::fp32) tensor = detail::at_least_float(tensor);
      if (state_.options.channels_last) tensor = tensor.contiguous();
    });
    return output;
  }

  std::shared_ptr<Module> module_;
  detail::ModelState state_;
};

}}  // namespace torchloop::v1
