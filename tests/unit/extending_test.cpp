// What a user's own callback can do.

#include "own_average.hpp"
#include "tests/support/testing.hpp"

namespace testing {

TEST_CASE("WeightAverage, copied under another name, works and resumes", "[device]") {
  const Folder folder;
  const auto device = each_device();
  for (const auto& [epochs, expected] : {std::pair{2, -1.25}, {3, -1.25 * 0.75 - 3 * 0.25}}) {
    const OneWeight one({.device = device});
    tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch&) {
      step.minimize(one.opt, one.weight * 1);
      step.mean("weight", one.weight);
    });
    const auto& average = trainer.add(user::OwnAverage({.decay = 0.75, .warm_up = false}));
    trainer.add(tl::Checkpointing({.directory = folder.path, .resume = true}));
    const Batches batches{filled(1, 1)};
    CHECK(trainer.fit(batches, batches, {.epochs = epochs}).last("valid/weight") == expected);
    CHECK(one.value() == -epochs);
    average.apply();
    CHECK(one.value() == expected);
  }
}

TEST_CASE("what a hook reports is filed under the epoch that it belongs to") {
  struct Reports : tl::Callback {
    void on_update_end(tl::Run& run) override { run.mean("both", 10); }
    void on_validation_end(tl::Run& run) override { run.mean("validated", run.updates()); }
    void on_epoch_end(tl::Run& run) override {
      run.mean("ended", run.epochs());
      run.mean("both", 40);
    }
  };
  const Folder folder;
  const OneWeight one;
  tl::Trainer trainer(one.rt, one.step());
  trainer.add(tl::CsvLog(folder / "log.csv"));
  trainer.add(tl::Progress());
  const auto& stopping =
      trainer.add(tl::EarlyStopping({.metric = "train/ended", .goal = tl::Goal::maximize}));
  trainer.add(Reports());
  const Batches batches(2, filled(1, 1));
  CHECK_THAT(printed_by([&] { trainer.fit(batches, batches, {.updates = 5}); }),
             ContainsSubstring("epoch 2  train/ended 2.000\n"));
  CHECK(stopping.best() == 2);
  CHECK(read_file(folder / "log.csv") ==
        "epoch,updates,train/loss,train/both,valid/loss,train/validated,train/ended\n"
        "1,2,1,20,1,2,1\n2,4,1,20,1,4,2\n3,5,1,10,1,5,\n");
}

TEST_CASE("a runtime gives its models, optimizers and weights by name", "[device]") {
  Usual usual({.device = each_device()}, nn::Sequential{nn::BatchNorm1d(4), nn::Linear(4, 3)});
  const auto& rt = usual.rt;
  CHECK(rt.models().at("net") == usual.net.ptr());
  CHECK(&*rt.optimizers().at("opt") == &*usual.opt);
  CHECK(rt.weights().size() == 4 + 3);
  CHECK(rt.parameters().size() == 4);
  CHECK(rt.parameters().at("net/1.bias").is_same(usual.net->parameters().back()));

  const auto before = weights(*usual.net);
  auto snapshot = rt.snapshot_weights();
  usual.trainer.step(small_data(8));
  const auto trained = weights(*usual.net);
  CHECK(distance(trained, before) > 0);
  auto wrong = snapshot;
  wrong.set("net/1.bias", torch::zeros({5}));
  CHECK_FAILS(rt.restore_weights(wrong), "net/1.bias has shape [5]");
  CHECK(distance(weights(*usual.net), trained) == 0);
  rt.restore_weights(snapshot);
  CHECK(distance(weights(*usual.net), before) == 0);
}

TEST_CASE("sums and broadcasts in a group of one change nothing") {
  const tl::Runtime rt({.device = "cpu"});
  const auto tensor = torch::tensor({1, 2}, torch::kShort);
  CHECK(rt.sum(2.5) == 2.5);
  CHECK(rt.sum(tensor).equal(tensor));
  CHECK(!rt.sum(tensor).is_alias_of(tensor));
  CHECK_FAILS(rt.broadcast(tensor, 1), "root must be from 0 to 0");
  CHECK_FAILS(rt.sum(Tensor()), "undefined");
}

TEST_CASE("a callback of one's own saves to one file, and resumes a program of two fits") {
  struct OneFile : tl::Callback {
    explicit OneFile(std::filesystem::path given) : path(std::move(given)) {}
    void on_setup(tl::Run& run) override { run.resume(path, {.skip_lost_fits = true}); }
    void on_update_end(tl::Run& run) override {
      CHECK_FAILS(run.resume(path), "on_setup");
      run.save();
    }
    void on_save(tl::Run& run) override { run.runtime().save(path); }
    std::filesystem::path path;
  };
  const Folder folder;
  const Warnings warnings;
  const auto run = [&](std::int64_t crash) {
    const OneWeight one;
    tl::Trainer trainer(one.rt, one.step());
    trainer.add(crash_at(crash));
    trainer.add(OneFile(folder / "state.safetensors"));
    trainer.fit(Batches(2, filled(1, 1)));
    one.weight.detach().mul_(100);
    trainer.fit(Batches(3, filled(1, 10)));
    return one.value();
  };
  CHECK_THROWS_AS(run(4), std::domain_error);
  CHECK(run(0) == -230);
}

TEST_CASE("the hooks run in the order that the manual gives") {
  struct Tracing : tl::Callback {
    Tracing(std::string given_mark, std::string& given_trace)
        : mark(std::move(given_mark)), trace(given_trace) {}
    void note(const char* hook) { trace += hook + mark + ' '; }
    void on_setup(tl::Run&) override { note("on_setup"); }
    void on_fit_begin(tl::Run&) override { note("on_fit_begin"); }
    void on_epoch_begin(tl::Run&) override { note("on_epoch_begin"); }
    void on_batch_end(tl::Run&) override { note("on_batch_end"); }
    void on_update_end(tl::Run&) override { note("on_update_end"); }
    void on_evaluation_begin(tl::Run&) override { note("on_evaluation_begin"); }
    void on_validation_end(tl::Run&) override { note("on_validation_end"); }
    void on_evaluation_end(tl::Run&) override { note("on_evaluation_end"); }
    void on_epoch_end(tl::Run&) override { note("on_epoch_end"); }
    void after_epoch(tl::Run&) override { note("after_epoch"); }
    void before_save(tl::Run&) override { note("before_save"); }
    void on_save(tl::Run&) override { note("on_save"); }
    void on_fit_end(tl::Run&) override { note("on_fit_end"); }
    std::string mark;
    std::string& trace;
  };
  std::string trace, expected;
  const OneWeight one;
  tl::Trainer trainer(one.rt, one.step());
  trainer.add(Tracing("1", trace));
  trainer.add(Tracing("2", trace));
  trainer.fit(Batches(2, filled(1, 1)), Batches{filled(1, 1)}, {.accumulate = 2});
  for (const std::string hook :
       {"on_setup", "on_fit_begin", "on_epoch_begin", "on_batch_end", "on_batch_end",
        "on_update_end", "on_evaluation_begin", "on_validation_end", "on_evaluation_end",
        "on_epoch_end", "after_epoch", "before_save", "on_save", "on_fit_end"}) {
    const bool undoes = hook == "on_evaluation_end";
    expected += c10::str(hook, undoes ? "2 " : "1 ", hook, undoes ? "1 " : "2 ");
  }
  CHECK(trace == expected);
}

}  // namespace testing
