// Google Benchmark over all cases, named COMPARISON/SIDE/DEVICE. With --serve it reads names from
// standard input and answers each with a line of JSON, so that scripts/bench can alternate between
// processes that are tuned differently. With --answer it does so for the names that follow.

#include <benchmark/benchmark.h>
#include <torch/torch.h>

#include <iostream>
#include <torchloop/distributed.hpp>
#include <torchloop/torchloop.hpp>

#include "benchmarks/cases.hpp"

namespace {

namespace tl = torchloop;

using bench::megabytes;

/// False where this process is already tuned further.
bool tune(bench::Tuning wanted) {
  static auto current = bench::Tuning::none;
  if (wanted < current) return false;
  if (wanted >= bench::Tuning::cache) tl::cache_cpu_memory();
  if (wanted >= bench::Tuning::all) tl::tune_cpu_kernels();
  current = wanted;
  return true;
}

/// Google Benchmark's own table, `--serve`, or `--answer`.
enum class Mode : std::uint8_t { listing, serving, answering };

/// A trial goes on each time it is asked for, until a server is told to forget.
std::map<std::string, bench::Trial>& trials() {
  static std::map<std::string, bench::Trial> kept;
  return kept;
}

void measure(benchmark::State& state, const bench::Case& entry, torch::Device device,
             std::int64_t repeats, Mode mode) {
  if (!tune(entry.tuning)) {
    state.SkipWithError("this process is already tuned, which would be unfair");
    return;
  }
  auto& trial = trials()[c10::str(entry.comparison, entry.side, device)];
  const auto without_trial = megabytes("VmRSS:");
  const auto start = std::chrono::steady_clock::now();
  if (!trial.run)
    trial =
        entry.set_up({.device = device, .group = tl::join(), .compared = mode == Mode::serving});
  state.counters["set_up_s"] =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  const auto peak_of_set_up = megabytes("VmHWM:");
  const tl::Runtime rt({.device = device, .group = tl::alone()});
  bench::restart_peak();
  const auto before = megabytes("VmRSS:");
  const auto early_result = bench::warm_up(trial, device, repeats);
  rt.synchronize();
  while (state.KeepRunningBatch(repeats)) {
    trial.run(repeats);
    rt.synchronize();
  }
  state.counters["result"] = early_result ? *early_result : trial.result();
  state.counters["extra_mb"] = megabytes("VmHWM:") - before;
  state.counters["process_mb"] = std::max(megabytes("VmHWM:"), peak_of_set_up);
  state.counters["whole_mb"] = state.counters["process_mb"] - without_trial;
  if (trial.figures) {
    for (const auto& [name, value] : trial.figures()) state.counters[name] = value;
  }
  if (mode == Mode::listing) trials().clear();
}

struct LineReporter : benchmark::BenchmarkReporter {
  bool ReportContext(const Context&) override { return true; }
  void ReportRuns(const std::vector<Run>& runs) override {
    answer["name"] = runs.front().run_name.function_name;
    answer["ms"] = runs.front().GetAdjustedRealTime();
    for (const auto& [name, counter] : runs.front().counters) answer[name] = counter.value;
  }
  nlohmann::json answer;
};

void answer(const std::string& name) {
  LineReporter reporter;
  benchmark::RunSpecifiedBenchmarks(&reporter, '^' + name + '/');
  if (tl::join().rank() == 0) std::cout << reporter.answer << '\n' << std::flush;
}

void register_cases(Mode mode) {
  auto cases = bench::step_cases();
  std::ranges::move(bench::control_cases(), std::back_inserter(cases));
  std::ranges::move(bench::part_cases(), std::back_inserter(cases));
  std::ranges::move(bench::large_cases(), std::back_inserter(cases));
  if (std::getenv("TORCHLOOP_ARCHIVES") != nullptr)
    std::ranges::move(bench::exported_cases(), std::back_inserter(cases));
  std::ranges::stable_sort(cases, {}, &bench::Case::tuning);
  std::vector<torch::Device> devices{torch::kCPU};
  if (torch::cuda::is_available()) devices.emplace_back(torch::kCUDA);
  for (const auto& entry : cases) {
    for (const auto device : devices) {
      // A server runs short bursts, and many of them.
      const auto repeats =
          entry.repeats *
          ((mode == Mode::serving && device.is_cpu()) || entry.takes_seconds ? 1 : 10);
      const auto name = c10::str(entry.comparison, '/', entry.side, '/', device);
      benchmark::RegisterBenchmark(name.c_str(), measure, entry, device, repeats, mode)
          ->Iterations(repeats)
          ->UseRealTime()
          ->Unit(benchmark::kMillisecond);
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv);
  const std::vector<std::string> words(argv + 1, argv + argc);
  const auto mode = words == std::vector<std::string>{"--serve"} ? Mode::serving
                    : words.size() > 1 && words[0] == "--answer" ? Mode::answering
                                                                 : Mode::listing;
  register_cases(mode);
  if (mode == Mode::serving) {
    std::cout << nlohmann::json{{"libtorch", TORCH_VERSION},
                                {"torchloop", tl::version},
                                {"compiler", __VERSION__},
                                {"threads", torch::get_num_threads()},
                                {"cuda", torch::cuda::is_available()}}
              << '\n'
              << std::flush;
    for (std::string name; std::getline(std::cin, name);) {
      name == "forget" ? trials().clear() : answer(name);
    }
  } else if (mode == Mode::answering) {
    std::for_each(words.begin() + 1, words.end(), answer);
  } else if (benchmark::ReportUnrecognizedArguments(argc, argv)) {
    return 1;
  } else {
    benchmark::RunSpecifiedBenchmarks();
  }
  trials().clear();
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
