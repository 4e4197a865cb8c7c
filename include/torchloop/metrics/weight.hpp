#pragma once

#include <torchloop/core/number.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// How much the value of one batch or slice counts among the others of an update or an epoch.
struct Weight {
  Weight(const Number& given) : count(given) {}

  /// What the value was divided by.
  Number count;
  /// The part of `count` that one sample brings. Sums are kept in such units, so that where all
  /// samples count alike they round as sums over samples do. With 0, `count` is taken as it is.
  double unit = 0;
  /// On an accelerator: the factor by which padding and class weights change `count`, which is then
  /// a number on the host. The host never reads it, and it is exactly 1 where they change nothing.
  torch::Tensor fraction{};
  /// The value was not divided at all, so the values of a batch's parts add up.
  bool summed = false;
};

inline Weight kept_by(LateAction& action, Weight weight) {
  weight.count = kept_by(action, weight.count);
  weight.fraction = action.keep(weight.fraction);
  return weight;
}

[[gnu::flatten]] inline Weight as_usual(const Weight& kept) {
  auto weight = kept;
  if (!kept.count.on_host()) weight.count = as_usual(kept.count);
  return weight;
}

}}}  // namespace torchloop::v1::detail
