#include "examples/common/flags.hpp"

#include <CLI/CLI.hpp>

namespace example {

std::optional<int> parse_flags(int argc, char** argv, const std::string& description, Flags& flags,
                               const std::vector<OwnFlag>& own) {
  const CLI::Range positive(std::int64_t{1}, std::int64_t{1'000'000'000}, "POSITIVE");
  CLI::App app(description);
  app.option_defaults()->always_capture_default();
  for (const auto& flag : own) {
    if (auto* const* on = std::get_if<bool*>(&flag.value)) {
      app.add_flag(flag.name, **on, flag.help);
      continue;
    }
    const auto* const* number = std::get_if<std::int64_t*>(&flag.value);
    auto* option = std::visit(
        [&](auto* value) { return app.add_option(flag.name, *value, flag.help); }, flag.value);
    option->required(flag.required);
    if (number != nullptr) option->check(positive);
  }
  app.add_option("--device", flags.device, "auto, cpu, cuda, cuda:1, mps or xpu");
  app.add_option("--epochs", flags.epochs, "Passes over the data, in total")->check(positive);
  app.add_option("--updates", flags.updates, "End after so many updates, in total")
      ->check(positive);
  app.add_option("--batch-size", flags.batch_size, "Samples in a batch, over all processes")
      ->check(positive);
  app.add_option("--lr", flags.lr, "The learning rate");
  app.add_option("--seed", flags.seed, "Seeds the weights and the order of the data");
  app.add_option("--threads", flags.threads, "CPU threads; 0 leaves it to LibTorch")
      ->check(CLI::Range(0, 1024));
  app.add_option("--precision", flags.precision, "The type that the model computes in")
      ->check(CLI::IsMember({"fp32", "bf16", "fp16"}));
  app.add_flag("--capture", flags.capture, "Record the step as a CUDA graph, and replay it");
  app.add_flag("--compile,!--no-compile", flags.compile, "Compile the step, or run it as usual");
  app.add_option("--timeout", flags.timeout, "Seconds that a process waits for the others");
  app.add_option("--json", flags.json, "Write the results to this file");
  auto* out =
      app.add_option("--out", flags.out,
                     "Keep checkpoints, logs and the final weights here, and resume from them");
  app.add_option("--save-every", flags.save_every, "Updates between checkpoints; 0 is each epoch")
      ->check(CLI::NonNegativeNumber)
      ->needs(out);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }
  return std::nullopt;
}

}  // namespace example
