// Batches from a mapped file and from a stream, against those from memory and from a loop by hand.

#include <torch/torch.h>
#include <unistd.h>

#include <torchloop/torchloop.hpp>

#include "benchmarks/cases.hpp"

namespace bench {
namespace {

/// A shuffled epoch of 400 MB, in batches of 256 rows of 1 KB.
auto shuffled_trial(bool mapped) {
  return [=](const Setting& setting) {
    auto rows = torch::ones({setting.small ? 1000 : 400'000, 256});
    if (mapped) {
      const auto path =
          std::filesystem::temp_directory_path() / c10::str("torchloop-", getpid(), ".npy");
      torchloop::save_tensors({{"rows", rows}}, path);
      rows = torchloop::load_tensor(path);
      std::filesystem::remove(path);
    }
    const torchloop::Loader loader(torchloop::tensors(rows), {.batch_size = 256, .shuffle = true});
    const auto seen = std::make_shared<double>();
    return repeating(
        [=] {
          for (const auto& batch : loader) *seen += batch.input[0][0].item<double>();
        },
        [=] { return *seen; });
  };
}

/// Like a solver, it writes each sample over the last.
struct Refilling {
  std::optional<torchloop::Batch> next(torch::Generator&) const {
    *sample.input.data_ptr<float>() = 1;
    return sample;
  }
  torchloop::Batch sample{torch::ones({64}), torch::ones({8})};
};

constexpr std::int64_t stream_batch = 50, stream_batches = 200;

/// 10,000 samples in batches. By hand they are not shuffled, and go straight to their rows.
auto stream_trial(bool by_hand) {
  return [=](const Setting&) {
    const auto seen = std::make_shared<double>();
    const auto use = [seen](const torchloop::Batch& batch) {
      *seen += static_cast<double>(batch.input.size(0));
    };
    const torchloop::StreamLoader loader(
        Refilling(),
        {.batch_size = stream_batch, .epoch_batches = stream_batches, .shuffle_buffer = 1000});
    const auto loop = [use, source = Refilling()] {
      auto generator = at::detail::createCPUGenerator();
      for (std::int64_t i = 0; i < stream_batches; ++i) {
        const torchloop::Batch batch{torch::empty({stream_batch, 64}),
                                     torch::empty({stream_batch, 8})};
        for (std::int64_t row = 0; row < stream_batch; ++row) {
          const auto sample = source.next(generator).value_or(torchloop::Batch());
          std::copy_n(sample.input.data_ptr<float>(), 64, batch.input.data_ptr<float>() + row * 64);
          std::copy_n(sample.target.data_ptr<float>(), 8, batch.target.data_ptr<float>() + row * 8);
        }
        use(batch);
      }
    };
    if (by_hand) return repeating(loop, [=] { return *seen; });
    return repeating(
        [=] {
          for (const auto& batch : loader) use(batch);
        },
        [=] { return *seen; });
  };
}

}  // namespace

std::vector<Case> data_cases() {
  return {{"mapped", "plain", 1, shuffled_trial(false)},
          {"mapped", "torchloop", 1, shuffled_trial(true)},
          {"stream", "plain", 4, stream_trial(true)},
          {"stream", "torchloop", 4, stream_trial(false)}};
}

}  // namespace bench
