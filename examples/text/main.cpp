#include "examples/common/job.hpp"
#include "examples/text/lines.hpp"
#include "examples/text/transformer.hpp"

namespace {

std::string write_a_line(const tl::Runtime& rt, const tl::Model<example::ByteTransformer>& net) {
  const auto scope = rt.evaluating();
  std::vector<std::int64_t> bytes{'\n'};
  std::string line;
  while (std::ssize(bytes) < example::context_bytes) {
    const auto scores = net(torch::tensor(bytes).unsqueeze(0).to(rt.device()))[0][-1];
    const auto next = (scores / 0.7).softmax(0).multinomial(1).item<std::int64_t>();
    if (next == '\n') break;
    bytes.push_back(next);
    line += next < ' ' || next == 127 ? ' ' : static_cast<char>(next);
  }
  return line;
}

}  // namespace

int main(int argc, char** argv) {
  std::filesystem::path data;
  std::int64_t accumulate = 2;
  example::Job job("Trains a small causal transformer on the bytes of a text file.",
                   {.epochs = 20, .batch_size = 16, .lr = 5e-3},
                   {{"--data", &data, "A text file; each line is a sample", /*required=*/true},
                    {"--accumulate", &accumulate, "The batches in one update"}});

  return job.run(argc, argv, [&](const tl::Runtime& rt) {
    const tl::Loader train(
        example::Lines(data),
        {.batch_size = job.batch_size, .shuffle = true, .workers = 1, .seed = job.seed});
    const auto net = rt.model("net", example::ByteTransformer(example::context_bytes));
    const auto opt = rt.optimizer<tl::AdamW>("opt", net, {.lr = job.lr});
    const auto updates = job.epochs * ((train.size() + accumulate - 1) / accumulate);
    opt.schedule(
        tl::warmup(updates / 20, tl::cosine({.updates = updates - updates / 20, .floor = 0.1})));
    opt.clip_norm(1.0);

    auto trainer =
        job.trainer<example::Tokens>(rt, [=](tl::Step& step, const example::Tokens& batch) {
          // Weighted by tokens, a long line counts for more than a short one, whatever batch it is
          // in.
          const auto count = (batch.next != example::padding).sum();
          const auto loss = tl::cross_entropy(net(batch.bytes).flatten(0, 1), batch.next.flatten());
          step.minimize(opt, loss, {.weight = count});
          step.mean("loss", loss, count);
        });
    trainer.add(tl::GradientNorm(opt));
    trainer.add(tl::Progress());
    auto options = job.limits();
    options.accumulate = accumulate;
    if (!job.finish(trainer.fit(train, options), net,
                    {torch::zeros({1, example::context_bytes}, torch::kLong)},
                    {.varying = {{.dimension = 1}}}))
      return;

    for (int i = 0; i < 3; ++i) {
      const auto line = write_a_line(rt, net);
      job.results["samples"].push_back(line);
      job.print() << "> " << line << '\n';
    }
  });
}
