#pragma once

#include <cstddef>
#include <torchloop/core/number.hpp>
#include <torchloop/core/weights.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Combines one optimizer's gradients over all processes, once an update.
///
/// A parameter's gradient times `factor` is this process's weighted sum of gradients, sum(w g).
/// Every process calls `finish` once an update; the two calls before it are optional, and only
/// let the transfer start sooner.
class GradientReducer {
 public:
  virtual ~GradientReducer() = default;

  /// Says which parameters the next update has. Returns whether they differ from the last one's.
  virtual bool set_parameters(const Tensors& parameters) = 0;
  /// Takes one gradient from a running backward pass, before autograd adds it to its parameter's.
  virtual void on_gradient(std::size_t index, const torch::Tensor& gradient, double factor) = 0;
  /// Starts to send all that has not left yet, and takes the gradients from the parameters.
  virtual void start(double factor) = 0;
  /// Whether `start` has been called for this update.
  virtual bool started() const = 0;
  /// Waits for the gradients' sums. It also sums `numbers` over the processes, in a message that it
  /// sends anyway, and returns those sums.
  virtual std::vector<double> finish(double factor, const std::vector<double>& numbers) = 0;
  /// After `finish`: leaves sum(w g) times `factor` in each parameter that any process used.
  virtual void hand_back(const Number& factor) = 0;
  /// Forgets an update that will not be finished.
  virtual void abandon() = 0;
};

}}}  // namespace torchloop::v1::detail
