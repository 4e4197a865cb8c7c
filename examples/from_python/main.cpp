#include <torchloop/exported.hpp>

#include "examples/common/job.hpp"

namespace {

/// PEFT's files leave the adapter's name out of their keys.
std::string as_peft_saves_it(std::string key) {
  constexpr std::string_view name = ".default";
  const auto found = key.rfind(name);
  return found == std::string::npos ? key : key.erase(found, name.size());
}

}  // namespace

int main(int argc, char** argv) {
  std::filesystem::path folder;
  example::Job job("Fine-tunes the LoRA adapters of a language model that export.py wrote.",
                   {.epochs = 1, .batch_size = 4, .lr = 2e-3},
                   {{"--model", &folder, "The folder that export.py made; the adapter goes there",
                     /*required=*/true}});

  return job.run(argc, argv, [&](const tl::Runtime& rt) {
    if (!job.out.empty() && weakly_canonical(job.out) == weakly_canonical(folder))
      throw std::runtime_error(
          "--out gets a model.pt2 too, so it must be another folder than --model");
    const auto net = rt.model("net", tl::Exported(folder / "model.pt2"), {.save_frozen = false});
    const auto opt = rt.optimizer<tl::AdamW>("opt", net, {.lr = job.lr});

    // Each token's target is the next one.
    const auto next_tokens = [&](const char* name) {
      const auto rows = tl::load_tensor(folder / name);
      return tl::tensors(rows.slice(1, 0, -1), rows.slice(1, 1));
    };
    const tl::Loader train(next_tokens("train.npy"),
                           {.batch_size = job.batch_size, .shuffle = true, .seed = job.seed});
    const tl::Loader valid(next_tokens("valid.npy"), {.batch_size = job.batch_size});

    auto trainer = job.trainer(rt, [=](tl::Step& step, const tl::Batch& batch) {
      const auto loss = tl::cross_entropy(net(batch.input).flatten(0, 1), batch.target.flatten());
      step.minimize(opt, loss);
      step.mean("loss", loss);
    });
    trainer.add(tl::Progress());
    const double before = trainer.evaluate(valid).last("valid/loss");
    job.results["loss_before"] = before;
    job.print() << "the validation loss starts at " << before << '\n';

    if (!job.finish(trainer.fit(train, valid, job.limits()))) return;
    rt.on_rank_zero([&] {
      tl::save_weights(net, folder / "adapter_model.safetensors",
                       {.trainable_only = true, .rename = as_peft_saves_it, .buffers = false});
      if (job.out.empty()) return;
      tl::save_model(net, {tl::load_tensor(folder / "valid.npy").slice(0, 0, 1).slice(1, 1)},
                     job.out / "model.pt2", {.varying = {{.dimension = 1}}});
    });
  });
}
