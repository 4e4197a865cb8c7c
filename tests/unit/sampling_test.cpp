// What is drawn for training and for validation, across resumes and around the loop.

#include "tests/support/testing.hpp"

namespace testing { namespace {

struct Noise {
  std::optional<tl::Batch> next(torch::Generator& generator) const {
    return tl::Batch{torch::rand({}, generator)};
  }
};

TEST_CASE("a validation stream does not repeat the training stream of its seed") {
  const OneWeight one;
  const tl::StreamOptions options{.batch_size = 4, .epoch_batches = 1};
  const auto history = tl::Trainer(one.rt, one.step())
                           .fit(tl::StreamLoader(Noise{}, options),
                                tl::StreamLoader(Noise{}, options), {.epochs = 2});
  const auto valid = history.series("valid/loss");
  CHECK(valid[0] == valid[1]);
  CHECK(std::ranges::count(history.series("train/loss"), valid[0]) == 0);
}

TEST_CASE("find_lr leaves a stream where it was") {
  const auto first_loss = [](bool searches) {
    const OneWeight one;
    const tl::StreamLoader live(Noise{}, {.batch_size = 4, .epoch_batches = 5});
    tl::Trainer trainer(one.rt, one.step());
    if (searches) tl::find_lr(trainer, one.opt, live, {.updates = 3});
    return trainer.fit(live).last("train/loss");
  };
  CHECK(first_loss(true) == first_loss(false));
}

TEST_CASE("priorities that change with each update, and published weights, resume exactly") {
  const auto train = [](const Folder& folder, std::int64_t crash) {
    Usual run;
    auto priorities = torch::ones({40});
    run.rt.track("priorities", priorities);
    const tl::PublishedWeights published(run.net, {.every_updates = 4});
    auto actor = small_net();
    run.trainer.add(published);
    run.trainer.add(Hooks([&](tl::Run& now) {
      published.copy_to(actor);
      priorities[now.updates()] += 20 * actor->parameters()[0].detach().abs().sum();
    }));
    run.trainer.add(crash_at(crash));
    run.trainer.add(
        tl::Checkpointing({.directory = folder.path, .every_updates = 1, .resume = true}));
    run.trainer.fit(rows(small_data(40), {.batch_size = 4, .weights = priorities}), {.epochs = 2});
    auto result = weights(*run.net);
    result.push_back(priorities);
    return result;
  };
  const Folder whole, broken;
  CHECK_THROWS_AS(train(broken, 7), std::domain_error);
  CHECK(distance(train(broken, -1), train(whole, -1)) == 0);
}

TEST_CASE("a mask of bytes is a mask") {
  const auto source = tl::tensors(torch::arange(50), torch::arange(50));
  CHECK(tl::subset(source, (torch::arange(50) > 44).to(torch::kByte)).size() == 5);
  CHECK(tl::subset(source, torch::tensor({0, 1, 1}, torch::kByte)).size() == 3);
}

TEST_CASE("a record cannot take the place of a step's mean") {
  const std::string name = GENERATE("train/loss", "valid/loss");
  Scripted run({1, 2});
  run.trainer.add(Hooks([](tl::Run&) {}, [&](tl::Run& now) { now.record(name, 9); }));
  CHECK_FAILS(run.fit(1), "is the name of a mean");
}

TEST_CASE("updates inside a step are refused under micro_batch") {
  const OneWeight one;
  tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch&) {
    step.minimize(one.opt, one.weight * 1);
    step.update(one.opt);
  });
  trainer.fit(Batches{filled(4, 1)}, {.micro_batch = 4});
  CHECK_FAILS(trainer.fit(Batches{filled(4, 1)}, {.micro_batch = 2}), "under micro_batch");
  CHECK(one.value() == -1);
}

}}  // namespace testing
