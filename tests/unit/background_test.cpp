// Saves that are written while training goes on, and checkpoints with parts, in one process.

#include <future>

#include "tests/support/testing.hpp"

namespace testing { namespace {

TEST_CASE("a background save holds the moment at which it was asked for", "[device]") {
  const Folder folder;
  const tl::Runtime rt({.device = each_device()});
  const auto net = rt.model("net", nn::Linear(200, 200));
  for (const double value : {1, 2}) {
    net->weight.detach().fill_(value);
    std::promise<void> changed;
    rt.save(folder / "state",
            {.background = true, .before_write = [&] { changed.get_future().wait(); }});
    net->weight.detach().fill_(7);
    CHECK(folder.names().contains("state") == (value == 2));
    changed.set_value();
    rt.load(folder / "state");
    CHECK((net->weight == value).all().item<bool>());
  }
}

TEST_CASE("a background write that fails throws from the next save, and leaves the old file") {
  const Folder folder;
  const OneWeight one;
  one.rt.save(folder / "state");
  const auto whole = read_file(folder / "state");
  one.rt.save(folder / "state/inside", {.background = true});
  CHECK_FAILS(one.rt.save(folder / "next", {.background = true}), "cannot create the folder");
  CHECK(folder.names() == std::set<std::string>{"state"});
  CHECK(read_file(folder / "state") == whole);
  one.rt.save(folder / "next", {.background = true});
  one.rt.wait_for_saves();
  CHECK(read_file(folder / "next") == whole);
}

TEST_CASE("a fit fails for a background write that did, at its next save or its end") {
  const auto blocked = GENERATE(2, 5);
  const Folder folder;
  const OneWeight one;
  tl::Trainer trainer(one.rt, one.step());
  trainer.add(Hooks([&](tl::Run& run) {
    // In the place of the file that the writer opens.
    if (run.updates() == blocked)
      std::filesystem::create_directories(folder / c10::str("checkpoint-0000000", blocked,
                                                            ".safetensors.", getpid(),
                                                            ".partial/x"));
  }));
  trainer.add(
      tl::Checkpointing({.directory = folder.path, .every_updates = 2, .background = true}));
  CHECK_FAILS(trainer.fit(Batches(5, filled(1, 1))), "cannot open");
  CHECK(one.value() == (blocked == 2 ? -4 : -5));
}

TEST_CASE("background saves leave the files that plain ones do, through a crash and several fits") {
  const auto crash = GENERATE(0, 5, 13);
  const auto files = [&](bool background) {
    const Folder folder;
    for (const int at : {crash, 0}) {
      Usual usual;
      usual.trainer.add(tl::WeightAverage({.decay = 0.5}));
      usual.trainer.add(crash_at(at));
      usual.trainer.add(tl::Checkpointing({.directory = folder.path,
                                           .every_updates = 2,
                                           .resume = true,
                                           .best = "valid/loss",
                                           .background = background}));
      const auto data = rows(small_data(32), {.batch_size = 8, .shuffle = true});
      try {
        usual.trainer.fit(data, data, {.updates = 10});
        usual.trainer.fit(data, data, {.updates = 19});
      } catch (const std::domain_error&) {
        continue;
      }
      break;
    }
    std::map<std::string, std::string> all;
    for (const auto& name : folder.names()) all[name] = read_file(folder / name);
    return all;
  };
  const auto expected = files(false);
  CHECK(expected.size() >= 5);
  CHECK((files(true) == expected));
}

TEST_CASE("an optimizer that cannot be sharded is refused by name, also on one process") {
  struct Own : torch::optim::SGD {
    using SGD::SGD;
  };
  const tl::Runtime rt({.device = "cpu", .shard_optimizers = true});
  const auto net = rt.model("net", small_net());
  CHECK_FAILS(rt.optimizer<torch::optim::LBFGS>("search", net, torch::optim::LBFGSOptions(1)),
              "\"search\", a torch::optim::LBFGS, cannot be sharded");
  CHECK_FAILS(rt.optimizer("own", std::make_shared<Own>(net->parameters(), 0.1)),
              "Own, cannot be sharded");
  CHECK_FAILS(
      rt.model("bare",
               nn::BatchNorm1d(nn::BatchNorm1dOptions(2).affine(false).track_running_stats(false)),
               {.sync_batch_norm = true}),
      "neither affine");
}

}}  // namespace testing
