// Metrics of targets and scores that are not what they expect.

#include "tests/support/recorded.hpp"
#include "tests/support/testing.hpp"

namespace testing {

TEST_CASE("accuracy refuses several labels a sample, and takes soft ones", "[device]") {
  const auto device = each_device();
  const auto several = torch::tensor({{1., 0., 1.}, {0., 1., 0.}}, device),
             soft = several.softmax(1);
  CHECK_FAILS(tl::accuracy(several, several), "several labels");
  CHECK_FAILS(tl::top_k(2)(several, several), "several labels");
  CHECK_FAILS(tl::ConfusionMatrix(3).add(several, several), "several labels");
  CHECK(tl::accuracy(soft, soft).item<double>() == 1);

  const Usual usual({.device = device});
  const StepFunction step =
      tl::supervised(usual.net, usual.opt, nn::BCEWithLogitsLoss(), tl::accuracy);
  tl::Trainer trainer(usual.rt, GENERATE(false, true) ? recorded(step) : step);
  Batches batches(12, {small_data(2).input, soft});
  trainer.fit(batches);
  batches.back().target = several;
  CHECK_FAILS(trainer.fit(batches), "several labels");
}

TEST_CASE("labels that do not count from 0 are refused, and padding among right ones is not") {
  const auto metric = GENERATE(tl::auroc, tl::average_precision, tl::macro_f1);
  const auto labels = torch::tensor({0, 1, 1, 0, 1, 0});
  const auto one = torch::tensor({-1., 2., -0.5, 0.5, 1., -2.});
  const auto scores = GENERATE(false, true) ? one : torch::stack({-one, one}, 1);
  for (const auto& coded : {2 * labels - 1, labels + 1, 255 * labels})
    CHECK_FAILS(metric(scores, coded), "coded in another way");
  for (const int padding : {-100, -1, 255}) {
    CHECK(metric(torch::cat({scores, scores}), torch::cat({labels, torch::full({6}, padding)})) ==
          metric(scores, labels));
  }
  CHECK_FAILS(metric(torch::randn({3, 3}), torch::tensor({1, 2, 3})), "from 0");
}

TEST_CASE("a score of NaN that counts gives NaN or a failure") {
  const auto scores = torch::tensor({{1., 0.}, {0., 1.}, {double{NAN}, 0.}});
  for (const int last : {0, -100}) {
    const auto labels = torch::tensor({0, 1, last});
    tl::ConfusionMatrix matrix(2);
    matrix.add(scores, labels);
    CHECK_THAT(failure_of([&] { matrix.recall(); }),
               ContainsSubstring(last == 0 ? "NaN" : "no failure"));
    for (const double value :
         {tl::accuracy(scores, labels).item<double>(), tl::top_k(1)(scores, labels).item<double>(),
          tl::macro_f1(scores, labels), tl::macro_f1(scores.select(1, 0), 1 - labels),
          tl::auroc(scores, labels)}) {
      CHECK((last == 0 ? std::isnan(value) : value == 1));
    }
  }
}

TEST_CASE("perplexity takes probabilities as well as logits") {
  torch::manual_seed(GENERATE(1U, 2U, 3U));
  const auto logits = torch::randn({20, 5, 3});
  const auto labels = torch::randint(5, {20, 3}).masked_fill(torch::rand({20, 3}) < 0.2, -100);
  for (const auto& target : {labels, torch::randn_like(logits).softmax(1)}) {
    const auto expected = torch::cross_entropy_loss(logits, target).exp().item<double>();
    CHECK(tl::perplexity(logits, target) == Approx(expected));
    CHECK(tl::perplexity(logits.softmax(1), target) == Approx(expected));
  }
}

}  // namespace testing
