#pragma once

#include <torchloop/data/batch_stream.hpp>
#include <torchloop/device/random.hpp>
#include <torchloop/distributed/collectives.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// By how much the rows vary, since pressures or temperatures lie close together and far from 0.
inline bool differ_by_rounding(const torch::Tensor& a, const torch::Tensor& b) {
  const auto variation = b.size(0) > 1 ? b - b.mean(0) : b;
  return ((a - b).norm() <= 1e-3 * variation.norm() + 1e-6 * b.norm()).item<bool>();
}

/// Whether all processes have these values. Rounding may differ, as their processors may.
inline bool are_alike_on_all(const Tensors& tensors, const Collectives& group) {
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
  return !group.any(!std::ranges::equal(own, first, differ_by_rounding));
}

/// Those of `samples` that are the same in several readings on every process. The others have
/// random numbers in them, which are meant to differ.
inline Tensors steady_ones(Tensors samples, const BatchStream& data, const Collectives& group) {
  std::string own(samples.size(), 'y');
  for (int reading = 0; reading < 8 && own.find('y') != std::string::npos; ++reading) {
    const auto again = data.some_samples();
    for (std::size_t i = 0; i < samples.size(); ++i) {
      if (again.size() != samples.size() || content_of({again[i]}) != content_of({samples[i]}))
        own[i] = 'n';
    }
  }
  for (const auto& steady : group.all_gather(own)) {
    for (std::size_t i = 0; i < samples.size(); ++i) {
      if (i >= steady.size() || steady[i] == 'n') samples[i].reset();
    }
  }
  return samples;
}

/// Fails on all processes if they split each batch of `data`, and do not have the same data.
inline void require_same_data(BatchStream& data, const Collectives& group) {
  if (!group.several() || !data.sharded()) return;
  group.require_together("batches");
  if (!group.any(!data.is_found_alike())) return;
  group.require_same(data.description());
  const UndoneDraws draws;
  const auto samples = data.some_samples();
  require(are_alike_on_all(samples, group) ||
              are_alike_on_all(steady_ones(samples, data, group), group),
          "Loader: the processes have different data, so each would use only a part of its own. "
          "Where each is to bring its own batches, set .shard = false. Otherwise give all the same "
          "data. Their random numbers are the same only from a Runtime with a .seed until training "
          "begins; later, draw from a generator that has the same seed on all");
  data.note_alike();
}

}}}  // namespace torchloop::v1::detail
