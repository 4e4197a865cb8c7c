// The C interface. test_bindings.py runs this in a folder where it has written the archives.

#include <torchloop.h>

#include <future>
#include <random>
#include <torchloop/exported.hpp>

#include "tests/support/testing.hpp"

namespace testing { namespace {

tl_array array_of(const Tensor& tensor) {
  tl_array array{};
  array.data = tensor.data_ptr();
  array.type = tensor.dtype() == at::kFloat    ? TL_FLOAT32
               : tensor.dtype() == at::kDouble ? TL_FLOAT64
                                               : TL_INT64;
  array.rank = static_cast<std::int32_t>(tensor.dim());
  array.on_device = tensor.is_cpu() ? 0 : 1;
  for (int i = 0; i < array.rank; ++i) {
    array.shape[i] = tensor.size(i);
    array.strides[i] = tensor.stride(i) * tensor.element_size();
  }
  return array;
}

std::string outcome(int status) { return status == 0 ? "" : tl_last_error(); }

struct Host {
  explicit Host(const std::string& settings, const char* model = "closure.pt2") {
    REQUIRE(outcome(tl_trainer_create(&trainer, model, settings.c_str(), nullptr)).empty());
  }
  ~Host() { tl_trainer_destroy(trainer); }
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;

  std::string step(const Tensor& x, const Tensor& y) {
    const auto in = array_of(x), out = array_of(y);
    return outcome(tl_trainer_step(trainer, &in, 1, &out, 1, &loss));
  }

  Tensor predict(const Tensor& x) const {
    auto y = torch::empty({x.size(0), 2}, x.options());
    const auto in = array_of(x), out = array_of(y);
    REQUIRE(outcome(tl_trainer_predict(trainer, &in, 1, &out, 1)).empty());
    return y;
  }

  std::int64_t updates() const {
    tl_counts counts{};
    REQUIRE(tl_trainer_counts(trainer, &counts) == 0);
    return counts.updates;
  }

  tl_trainer trainer = nullptr;
  double loss = 0;
};

constexpr auto by_sgd = R"({"device": "cpu", "optimizer": {"type": "sgd", "lr": 0.1}})";

void descend(const tl::Exported& model, const Tensor& loss) {
  const auto weights = model.parameters();
  const auto slopes = torch::autograd::grad({loss}, weights);
  for (std::size_t i = 0; i < weights.size(); ++i) weights[i].detach().sub_(slopes[i], 0.1);
}

Tensor rows_of(std::int64_t rows, std::int64_t width, std::int64_t shift = 0) {
  return (torch::arange(rows * width) + shift).sin().view({rows, width});
}

std::string refusal_of(const std::string& settings) {
  tl_trainer trainer = nullptr;
  auto message = outcome(tl_trainer_create(&trainer, "closure.pt2", settings.c_str(), nullptr));
  if (message.empty()) tl_trainer_destroy(trainer);
  return message;
}

TEST_CASE("arrays of any type, layout, place and number of rows train as in a plain loop") {
  std::mt19937 random(0);  // NOLINT(cert-msc*,bugprone-random-generator-seed)
  Host host(by_sgd);
  tl::Exported model("closure.pt2");
  const auto laid_out = [&](const Tensor& values) {
    const auto typed = values.to(random() % 3 == 0 ? at::kDouble : at::kFloat);
    const auto way = random() % 4;
    return way == 0   ? typed.t().contiguous().t()
           : way == 1 ? typed.repeat_interleave(2, 0).slice(0, 0, {}, 2)
                      : typed;
  };
  for (int update = 0; update < 200; ++update) {
    const auto rows = static_cast<std::int64_t>(1 + random() % 3);
    const auto x = rows_of(rows, 3, update), y = rows_of(rows, 2, -update);
    REQUIRE(host.step(laid_out(x), laid_out(y)).empty());
    const auto loss = torch::mse_loss(model.forward(x), y);
    REQUIRE(host.loss == Approx(loss.item<double>()).margin(1e-4));
    descend(model, loss);
    REQUIRE(distance({host.predict(laid_out(x))}, {model.forward(x)}) < 1e-4);
  }
}

TEST_CASE("a model may have several inputs and outputs, or its own loss") {
  const auto x = rows_of(5, 3), y = rows_of(5, 2, 9), codes = torch::arange(5) % 3;
  double loss = 0;
  SECTION("several") {
    const Host host(by_sgd, "pair.pt2");
    tl::Exported model("pair.pt2");
    const std::array in{array_of(x), array_of(codes)}, out{array_of(y), array_of(x.select(1, 0))};
    for (int update = 0; update < 10; ++update) {
      REQUIRE(outcome(tl_trainer_step(host.trainer, in.data(), 2, out.data(), 2, &loss)).empty());
      const auto found = model.forward(Tensors{x, codes});
      const auto expected =
          torch::mse_loss(found[0], y) + torch::mse_loss(found[1], x.select(1, 0));
      CHECK(loss == Approx(expected.item<double>()).margin(1e-5));
      descend(model, expected);
    }
  }
  SECTION("own loss") {
    Host host(R"({"device": "cpu", "loss": "model", "optimizer": {"type": "sgd", "lr": 0.1}})",
              "scored.pt2");
    tl::Exported model("scored.pt2");
    const auto in = array_of(x), out = array_of(y);
    for (int update = 0; update < 10; ++update) {
      REQUIRE(outcome(tl_trainer_evaluate(host.trainer, &in, 1, &out, 1, &loss)).empty());
      REQUIRE(host.step(x, y).empty());
      const auto expected = model.forward(Tensors{x, y})[0];
      CHECK(loss == Approx(expected.item<double>()).margin(1e-5));
      CHECK(host.loss == Approx(expected.item<double>()).margin(1e-5));
      descend(model, expected);
    }
  }
}

TEST_CASE("bad input is named, and changes nothing") {
  Host host(R"({"device": "cpu", "loss": "cross_entropy"})");
  const auto x = rows_of(4, 3), classes = torch::arange(4) % 2, before = host.predict(x);
  CHECK_THAT(host.step(x.t(), classes),
             ContainsSubstring("input 0 has the shape [3, 4], and must have [any, 3]"));
  CHECK_THAT(host.step(x, classes + 1), ContainsSubstring("classes from 0 to 1"));
  CHECK_THAT(host.step(x, classes.to(at::kFloat)), ContainsSubstring("must be integers"));
  CHECK_THAT(outcome(tl_trainer_step(host.trainer, nullptr, 1, nullptr, 1, nullptr)),
             ContainsSubstring("null"));
  CHECK_THAT(outcome(tl_trainer_train(host.trainer, nullptr)), ContainsSubstring("\"replay\""));
  CHECK_THAT(outcome(tl_trainer_save(nullptr)), ContainsSubstring("never created"));
  CHECK_THAT(outcome(tl_predictor_destroy(reinterpret_cast<tl_predictor>(host.trainer))),
             ContainsSubstring("never created"));
  CHECK(host.updates() == 0);
  CHECK(host.predict(x).equal(before));
  CHECK(host.step(x, classes).empty());
  CHECK(host.loss == Approx(torch::cross_entropy_loss(before, classes).item<double>()));
  CHECK(tl_trainer_destroy(host.trainer) == 0);
  const Host next("{}");
  CHECK_THAT(host.step(x, classes), ContainsSubstring("has been destroyed"));
}

TEST_CASE("after a failure in the model, the trainer goes on from its last update") {
  const auto x = rows_of(5, 3), y = rows_of(5, 2, 9), codes = torch::arange(5) % 3,
             wrong = codes + 7;
  std::vector<double> losses;
  for (const bool fails : {false, true}) {
    Host host(R"({"device": "cpu"})", "pair.pt2");
    const std::array in{array_of(x), array_of(codes)}, bad{array_of(x), array_of(wrong)},
        out{array_of(y), array_of(x.select(1, 0))};
    for (int update = 0; update < 12; ++update) {
      if (fails && update % 5 == 1)
        CHECK(tl_trainer_step(host.trainer, bad.data(), 2, out.data(), 2, nullptr) == 1);
      REQUIRE(
          outcome(tl_trainer_step(host.trainer, in.data(), 2, out.data(), 2, &host.loss)).empty());
    }
    CHECK(host.updates() == 12);
    losses.push_back(host.loss);
  }
  CHECK(losses[0] == losses[1]);
}

TEST_CASE("a NaN is refused, and a run that has diverged keeps its checkpoints") {
  const Folder folder;
  const auto settings =
      R"({"device": "cpu", "optimizer": {"type": "sgd", "lr": 0.1}, "replay": {"capacity": 9},
          "checkpoints": {"every_updates": 1, "directory": ")" +
      (folder / "run").string() + "\"}}";
  const auto x = rows_of(4, 3), y = rows_of(4, 2), spoilt = x.sqrt();
  Host host(settings);
  REQUIRE(host.step(x, y).empty());
  const auto good = host.predict(x);
  const auto in = array_of(spoilt), out = array_of(y);
  CHECK_THAT(host.step(spoilt, y), ContainsSubstring("NaN"));
  CHECK_THAT(outcome(tl_trainer_push(host.trainer, &in, 1, &out, 1)), ContainsSubstring("NaN"));
  CHECK(host.predict(x).equal(good));

  const auto weights = (folder / "weights.pt").string();
  REQUIRE(outcome(tl_trainer_write_model(host.trainer, weights.c_str())).empty());
  CHECK_THAT(outcome(tl_trainer_write_model(host.trainer, "./closure.pt2")),
             ContainsSubstring("own archive"));
  for (int i = 0; i < 3; ++i) CHECK_THAT(host.step(x, y * 1e30), ContainsSubstring("diverged"));
  CHECK_THAT(outcome(tl_trainer_write_model(host.trainer, weights.c_str())),
             ContainsSubstring("diverged"));
  REQUIRE(tl_trainer_destroy(host.trainer) == 0);
  const Host resumed(settings), started(R"({"device": "cpu", "weights": ")" + weights + "\"}");
  REQUIRE(outcome(tl_trainer_resume(resumed.trainer, nullptr)).empty());
  CHECK(resumed.predict(x).equal(good));
  CHECK(started.predict(x).equal(good));
}

TEST_CASE("a wrong index or a missing target does not get into the replay buffer") {
  const Host host(R"({"device": "cpu", "replay": {"capacity": 9}})", "pair.pt2");
  const auto x = rows_of(5, 3), y = rows_of(5, 2), codes = torch::arange(5) % 3,
             from_one = codes + 1;
  const std::array in{array_of(x), array_of(codes)}, bad{array_of(x), array_of(from_one)},
      out{array_of(y), array_of(x.select(1, 0))};
  CHECK_THAT(outcome(tl_trainer_push(host.trainer, bad.data(), 2, out.data(), 2)),
             ContainsSubstring("counts from 0"));
  CHECK_THAT(outcome(tl_trainer_push(host.trainer, in.data(), 2, out.data(), 1)),
             ContainsSubstring("2 outputs"));
  CHECK_THAT(outcome(tl_trainer_train(host.trainer, nullptr)), ContainsSubstring("empty"));
}

TEST_CASE("settings load as people save them, or the mistake is named") {
  const Folder folder;
  const auto path = (folder / "settings.json").string();
  write_file(path,
             "\xEF\xBB\xBF{\r\n  // the rate\r\n  \"optimizer\": {\"type\": \"sgd\", /* large */ "
             "\"lr\": 1E-1},\r\n  \"device\": \"cpu\"\r\n}\r\n");
  Host saved(path), clean(by_sgd);
  for (auto* host : {&saved, &clean}) REQUIRE(host->step(rows_of(4, 3), rows_of(4, 2)).empty());
  CHECK(saved.predict(rows_of(4, 3)).equal(clean.predict(rows_of(4, 3))));

  CHECK_THAT(refusal_of(R"({"optimiser": {}})"),
             ContainsSubstring(R"("optimiser" is unknown; did you mean "optimizer")"));
  CHECK_THAT(refusal_of(R"({"optimizer": {"learning_rate": 1}})"),
             ContainsSubstring(R"(did you mean "optimizer.lr")"));
  CHECK_THAT(refusal_of(R"({"optimizer": {"lr": "0.1"}})"), ContainsSubstring("must be a number"));
  CHECK_THAT(refusal_of(R"({"optimizer": {"lr": -1}})"), ContainsSubstring("lr"));
  CHECK_THAT(refusal_of(R"({"optimizer": {"lr": null}})"), ContainsSubstring("must be a number"));
  CHECK(refusal_of(R"({"clip_norm": null, "schedule": null})").empty());
  CHECK_THAT(refusal_of(R"({"loss": "MSE"})"), ContainsSubstring(R"(did you mean "mse")"));
  CHECK_THAT(refusal_of(R"({"seed": 1, "seed": 2})"), ContainsSubstring("twice"));
  CHECK_THAT(refusal_of(R"({"seed": 1.5})"), ContainsSubstring("whole number"));
  CHECK_THAT(refusal_of(R"({"seed": 1,})"), ContainsSubstring("line 1"));
  CHECK_THAT(refusal_of("absent.json"), ContainsSubstring("cannot read absent.json"));
}

TEST_CASE("a run with a replay buffer, dropout and the host's own arrays resumes bit for bit") {
  const auto run = [](const Folder& folder, std::int64_t end, bool resumes) {
    Host host(
        R"({"device": "cpu", "replay": {"capacity": 20, "batch_size": 4}, "checkpoints": {"directory": ")" +
            (folder / "run").string() + "\"}}",
        "noisy.pt2");
    const auto state = rows_of(2, 3), step = torch::zeros({}, at::kLong);
    const auto in = array_of(state), count = array_of(step);
    REQUIRE(tl_trainer_keep(host.trainer, "state", &in) +
                tl_trainer_keep(host.trainer, "step", &count) ==
            0);
    if (resumes)
      CHECK_THAT(host.step(state, rows_of(2, 2)), ContainsSubstring("Call resume first"));
    int found = -1;
    REQUIRE(outcome(tl_trainer_resume(host.trainer, &found)).empty());
    CHECK((found == 1) == resumes);
    while (step.item<std::int64_t>() < end) {
      const auto y = state.slice(1, 1).cos();
      const auto out = array_of(y);
      REQUIRE(outcome(tl_trainer_push(host.trainer, &in, 1, &out, 1)).empty());
      // Some checkpoints have no update since the one before.
      if (step.item<std::int64_t>() % 14 < 7)
        REQUIRE(outcome(tl_trainer_train(host.trainer, nullptr)).empty());
      state.add_(host.predict(state).sum(1, true)).sin_();
      if (step.add_(1).item<std::int64_t>() % 7 == 0)
        REQUIRE(outcome(tl_trainer_save(host.trainer)).empty());
      REQUIRE((!resumes || step.item<std::int64_t>() > end - 12));
    }
    return state;
  };
  const Folder whole, broken;
  run(broken, 10, false);
  run(broken, 16, true);
  CHECK(run(broken, 25, true).equal(run(whole, 25, false)));
}

TEST_CASE("a trainer draws the same numbers beside other trainers, also on other threads") {
  const auto x = rows_of(4, 3), y = rows_of(4, 2);
  const auto losses = [&](int seed, const std::function<void()>& between_steps) {
    const auto settings = R"({"device": "cpu", "seed": )" + std::to_string(seed) + '}';
    const auto in = array_of(x), out = array_of(y);
    std::vector<double> found(20, std::nan(""));
    tl_trainer trainer = nullptr;
    tl_trainer_create(&trainer, "noisy.pt2", settings.c_str(), nullptr);
    for (auto& loss : found) {
      tl_trainer_step(trainer, &in, 1, &out, 1, &loss);
      between_steps();
    }
    tl_trainer_destroy(trainer);
    return found;
  };
  const auto alone = [&](int seed) { return losses(seed, [] {}); };
  const auto first = alone(1), second = alone(2);
  CHECK(first != second);
  CHECK(first == losses(1, [&] { Host(by_sgd, "noisy.pt2").step(x, y); }));
  auto beside = std::async(std::launch::async, alone, 2);
  CHECK(first == alone(1));
  CHECK(second == beside.get());
}

TEST_CASE("a directory of another seed is refused") {
  const Folder folder;
  const auto settings = [&](const std::string& seed) {
    return R"({"device": "cpu", "seed": )" + seed + R"(, "checkpoints": {"directory": ")" +
           (folder / "run").string() + "\"}}";
  };
  REQUIRE(tl_trainer_save(Host(settings("1")).trainer) == 0);
  CHECK_THAT(outcome(tl_trainer_resume(Host(settings("2")).trainer, nullptr)),
             ContainsSubstring("\"seed\" 1"));
}

TEST_CASE("arrays on a device are used where they lie, in the order of the host's stream") {
  needs_simulated();
  const auto device = simulated::device();
  Host on_cpu(by_sgd),
      host(c10::str(R"({"optimizer": {"type": "sgd", "lr": 0.1}, "device": ")", device, "\"}"));
  const auto x = rows_of(4, 3).to(device), y = rows_of(4, 2).to(device);
  auto in = array_of(x), out = array_of(y);
  in.stream = out.stream =
      reinterpret_cast<void*>(GENERATE(0L, 3L));  // NOLINT(performance-no-int-to-ptr)
  for (int update = 0; update < 10; ++update) {
    const simulated::Counting counted;
    REQUIRE(outcome(tl_trainer_step(host.trainer, &in, 1, &out, 1, &host.loss)).empty());
    if (update > 6) CHECK(counted->uploads == 0);
    REQUIRE(on_cpu.step(x.cpu(), y.cpu()).empty());
    CHECK(host.loss == Approx(on_cpu.loss).margin(1e-5));
  }
  CHECK(distance({host.predict(x).cpu()}, {on_cpu.predict(x.cpu())}) < 1e-5);
  CHECK(distance({host.predict(x.cpu())}, {on_cpu.predict(x.cpu())}) < 1e-5);
  CHECK_THAT(on_cpu.step(x, y), ContainsSubstring("is on a device, and the model is on the CPU"));
}

}}  // namespace testing
