#pragma once

#include <torchloop/data/batch_stream.hpp>
#include <torchloop/distributed/collectives.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Whether all processes have these values. Rounding may differ, as their processors may.
inline bool are_alike_on_all(const Tensors& tensors, const Collectives& group) {
  constexpr double rounding = 1e-3;
  std::string shapes;
  Tensors own, first;
  for (const auto& tensor : tensors) {
    const auto rows = some_rows_of(tensor);
    if (!rows.defined()) continue;
    shapes += text_of(tensor.sizes(), rows.is_complex());
    own.push_back(as_real(rows).to(torch::kDouble).nan_to_num(0, 0, 0));
    first.push_back(own.back().clone());
  }
  if (std::ranges::count(group.all_gather(shapes), shapes) != group.size()) return false;
  group.broadcast(first);
  return !group.any(!std::ranges::equal(own, first, [](const auto& a, const auto& b) {
    return ((a - b).norm() <= rounding * b.norm()).template item<bool>();
  }));
}

/// Fails on all processes if they split each batch of `data`, and do not have the same data.
inline void require_same_data(BatchStream& data, const Collectives& group) {
  if (!group.several()) return;
  data.check_once_if_sharded([&](const Tensors& samples) {
    group.require_together("batches");
    group.require_same(data.description());
    require(group.any(samples.empty()) || are_alike_on_all(samples, group),
            "Loader: the processes have different data, so each would use only a part of its own. "
            "Where each is to bring its own batches, set .shard = false. Otherwise give all the "
            "same data. Their random numbers are the same only from a Runtime with a .seed until "
            "training begins; later, draw from a generator of your own");
  });
}

}}}  // namespace torchloop::v1::detail
