#include "examples/common/job.hpp"

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <torchloop/distributed.hpp>

namespace example {

/// Measures `fit`, without what a resumed run had done before.
class Job::Meter : public tl::Callback {
 public:
  void on_fit_begin(tl::Run& run) override {
    samples -= run.samples();
    start_ = std::chrono::steady_clock::now();
  }
  void on_fit_end(tl::Run& run) override {
    run.runtime().synchronize();
    samples += run.samples();
    seconds += seconds_since(start_);
  }

  std::int64_t samples = 0;
  double seconds = 0;

 private:
  std::chrono::steady_clock::time_point start_;
};

Job::Job(std::string description, const Flags& defaults, std::vector<OwnFlag> own)
    : Flags(defaults), description_(std::move(description)), own_(std::move(own)) {}

int Job::run(int argc, char** argv, const std::function<void(const tl::Runtime&)>& body) {
  if (const auto status = parse_flags(argc, argv, description_, *this, own_)) return *status;
  try {
    run_with_flags(body);
    return EXIT_SUCCESS;
  } catch (const c10::Error& error) {
    std::cerr << "error: " + error.msg() + '\n';
  } catch (const std::exception& error) {
    std::cerr << std::string("error: ") + error.what() + '\n';
  }
  return EXIT_FAILURE;
}

void Job::run_with_flags(const std::function<void(const tl::Runtime&)>& body) {
  if (threads > 0) torch::set_num_threads(threads);
  // A compiled step needs neither.
  if (!compile || capture) {
    tl::cache_cpu_memory();
    tl::tune_cpu_kernels();
  }
  const tl::Runtime rt(
      {.device = device,
       .precision = precision == "bf16"   ? tl::Precision::bf16
                    : precision == "fp16" ? tl::Precision::fp16
                                          : tl::Precision::fp32,
       .seed = seed,
       .group = group ? group() : tl::join({.timeout = std::chrono::duration<double>(timeout)})});
  rank_ = rt.rank();
  const bool writes = rank_ == 0 && !json.empty();
  const auto unwritable = [&] { return std::runtime_error("cannot write " + json.string()); };
  if (writes) {
    // Now, so that a bad path does not cost a whole run.
    const bool existed = std::filesystem::exists(json);
    if (!std::ofstream(json, std::ios::app)) throw unwritable();
    if (!existed) std::filesystem::remove(json);
  }
  print() << rt.describe() << '\n';

  const auto start = std::chrono::steady_clock::now();
  body(rt);
  results["device"] = rt.device().str();
  results.emplace("seconds", seconds_since(start));
  const auto text = results.dump(2, ' ', false, nlohmann::json::error_handler_t::replace);
  if (writes && !(std::ofstream(json) << text << '\n' << std::flush)) throw unwritable();
}

std::vector<std::shared_ptr<tl::Callback>> Job::callbacks() {
  meter_ = std::make_shared<Meter>();
  if (out.empty()) return {meter_};
  return {meter_,
          std::make_shared<tl::Checkpointing>(tl::CheckpointingOptions{
              .directory = out, .every_updates = save_every, .resume = true}),
          std::make_shared<tl::StopOnSignal>(),
          std::make_shared<tl::StopOnNonFinite>(),
          std::make_shared<tl::CsvLog>(out / "metrics.csv"),
          std::make_shared<tl::TensorBoardLog>(out / "tensorboard")};
}

bool Job::finish(const tl::History& history) {
  for (const auto& name : history.names()) results["metrics"][name] = history.series(name);
  if (meter_->seconds > 0) {
    results["seconds"] = meter_->seconds;
    print() << meter_->samples << " samples in " << std::round(meter_->seconds * 100) / 100
            << " s, " << std::llround(static_cast<double>(meter_->samples) / meter_->seconds)
            << " samples/s\n";
  }
  if (history.stopped_by().starts_with("StopOnNonFinite")) {
    throw std::runtime_error(history.stopped_by());
  }
  if (!history.stopped_by().empty()) {
    print() << "saved; the same command goes on from here\n";
    return false;
  }
  return true;
}

std::ostream& Job::print() { return rank_ == 0 ? std::cout : nowhere_; }

}  // namespace example
