#include "benchmarks/cases.hpp"
#include "tests/support/testing.hpp"

namespace testing {

TEST_CASE("every benchmark runs on an accelerator, and its sides agree", "[device]") {
  auto cases = bench::step_cases();
  std::ranges::move(bench::control_cases(), std::back_inserter(cases));
  std::ranges::move(bench::part_cases(), std::back_inserter(cases));
  std::ranges::move(bench::large_cases(), std::back_inserter(cases));
  std::map<std::string, double> first_result;
  for (const auto& entry : cases) {
    if (entry.tuning == bench::Tuning::cache) continue;  // the same code as another side
    CAPTURE(entry.comparison, entry.side);
    const auto trial = entry.set_up({.device = accelerator(), .small = true});
    trial.run(2);
    const double result = trial.result();
    CHECK(result > 0);
    CHECK(result ==
          Approx(first_result.try_emplace(entry.comparison, result).first->second).epsilon(0.01));
  }
}

TEST_CASE("on an accelerator, the sides are compared before rounding drives them apart") {
  std::int64_t steps = 0;
  const bench::Trial counting{[&](std::int64_t more) { steps += more; },
                              [&] { return static_cast<double>(steps); }};
  CHECK(bench::warm_up(counting, accelerator(), 2000) == 6);
  CHECK(!bench::warm_up(counting, torch::kCPU, 2000));
}

}  // namespace testing
