#include <torchloop/io/safetensors.hpp>

#include "tests/support/testing.hpp"

namespace testing {

TEST_CASE("a mean is weighted by samples", "[device]") {
  const OneWeight one({.device = each_device()});
  const Batches batches{filled(3, 1), filled(1, 5)};
  const auto history = tl::Trainer(one.rt, one.step()).fit(batches, batches);
  CHECK(history.last("train/loss") == 2);
  CHECK(history.last("valid/loss") == 2);
  CHECK_FAILS(history.last("val/loss"), "train/loss, valid/loss");
}

TEST_CASE("an Accumulator counts past 2^24 exactly", "[device]") {
  const auto device = each_device();
  tl::Accumulator<3> totals;
  totals.add(1 << 24, torch::tensor(1 << 24).to(device), torch::tensor(16777216.F).to(device));
  for (int i = 0; i < 3; ++i) {
    totals.add(1, torch::tensor({true, false}).to(device), torch::ones({}, device));
  }
  for (std::size_t i = 0; i < 3; ++i) CHECK(totals[i] == 16777219);
  CHECK_FAILS(totals.add(1, 1, Tensor()), "undefined");
  CHECK(totals[0] == 16777219);
  CHECK_FAILS(totals[3], "index 3");
  totals.reset();
  CHECK(totals[1] == 0);
}

TEST_CASE("an Accumulator keeps no graph", "[device]") {
  const auto weight = torch::ones({}, torch::device(each_device()).requires_grad(true));
  const auto saved = torch::ones({4}, weight.device());
  tl::Accumulator<1> total;
  for (int i = 0; i < 10'000; ++i) total.add((weight * saved).sum());
  CHECK(saved.use_count() == 1);  // each graph would hold it
  CHECK(total[0] == 40'000);
}

TEST_CASE("losses and metrics have the values of their definitions", "[device]") {
  const auto device = each_device();
  const auto scores =
      torch::tensor({{3., 2., 1.}, {1., 3., 2.}, {3., 1., 2.}, {1., 2., 3.}}).to(device);
  const auto classes = torch::tensor({0, 2, 1, 2}).to(device);
  CHECK(tl::accuracy(scores, classes).item<double>() == 0.5);
  CHECK(tl::top_k(2)(scores, classes).item<double>() == 0.75);
  CHECK(tl::top_k(5)(scores, classes).item<double>() == 1);
  CHECK(tl::cross_entropy(scores, classes).item<double>() ==
        Approx(std::log(std::exp(1) + std::exp(2) + std::exp(3)) - 2.25));
  CHECK(tl::mse(scores, torch::zeros_like(scores)).item<double>() == Approx(14. / 3));
  CHECK(tl::mae(scores, torch::full_like(scores, 2)).item<double>() == Approx(2. / 3));
}

TEST_CASE("shapes that would broadcast are a failure with both") {
  CHECK_FAILS(tl::mse(torch::zeros({4, 1}), torch::zeros({4})), "[4, 1] and the target [4]");
  CHECK_FAILS(tl::accuracy(torch::zeros({4, 3}), torch::zeros({4, 1}, torch::kLong)), "[4, 1]");
  CHECK_FAILS(tl::cross_entropy(torch::zeros({4, 3}), torch::zeros({4})), "integers");
}

TEST_CASE("a confusion matrix gives precision, recall and F1", "[device]") {
  const auto device = each_device();
  tl::ConfusionMatrix matrix(3);
  const auto predicting = [&](const Tensor& classes) {
    return torch::one_hot(classes, 3).to(device, torch::kFloat);
  };
  matrix.add(predicting(torch::tensor({0, 0, 1})), torch::tensor({0, 1, 1}).to(device));
  matrix.add(predicting(torch::tensor({0, 1, 2})), torch::tensor({1, 1, -100}).to(device));
  CHECK(matrix.counts().equal(torch::tensor({{1, 0, 0}, {2, 2, 0}, {0, 0, 0}})));
  CHECK(distance({matrix.precision()}, {torch::tensor({1. / 3, 1., 0.})}) < 1e-7);
  CHECK(distance({matrix.recall()}, {torch::tensor({1., 0.5, 0.})}) < 1e-7);
  CHECK(distance({matrix.f1()}, {torch::tensor({0.5, 2. / 3, 0.})}) < 1e-7);
}

TEST_CASE("a State gives back what it was given") {
  tl::State inner;
  inner.set("best", INFINITY);
  tl::State state;
  state.set("count", std::int64_t{1} << 60);
  state.set("text", std::string("a\0\xff", 3));
  state.set("list", std::vector<float>{1.5F, -2});
  state.set("inner", inner);
  state = tl::detail::decode(tl::detail::encode(state));
  CHECK(state.get<std::int64_t>("count") == std::int64_t{1} << 60);
  CHECK(state.get<std::string>("text") == std::string("a\0\xff", 3));
  CHECK(state.get<std::vector<float>>("list") == std::vector<float>{1.5F, -2});
  CHECK(state.get<tl::State>("inner").get<double>("best") == INFINITY);
  CHECK(state.contains("inner"));
  CHECK(!state.contains("inn"));
  CHECK_FAILS(state.get("other"), "other");
}

}  // namespace testing
