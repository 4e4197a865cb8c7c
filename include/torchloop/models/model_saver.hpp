#pragma once

#include <string>
#include <torchloop/device/random.hpp>
#include <torchloop/models/archive_writer.hpp>
#include <torchloop/models/program.hpp>
#include <torchloop/models/size_formulas.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Traces a model at several sizes, makes one graph of that, and tries the graph at other sizes.
class ModelSaver {
 public:
  /// A value for each of the free sizes.
  using Sizes = std::vector<std::int64_t>;

  /// The module is in eval mode, and the example is on its device.
  ModelSaver(const torch::nn::Module& module, ModelFunction forward, Tensors example,
             std::vector<FreeSize> free_sizes)
      : module_(module),
        forward_(std::move(forward)),
        example_(std::move(example)),
        free_(std::move(free_sizes)) {}

  ~ModelSaver() {  // NOLINT(bugprone-exception-escape): the state came from these generators
    if (draws_) set_random_state(device_, random_);
  }
  ModelSaver(const ModelSaver&) = delete;
  ModelSaver& operator=(const ModelSaver&) = delete;

  ArchiveWriter checked_archive(const std::vector<std::string>& input_names) {
    Sizes given;
    for (const auto& size : free_)
      given.push_back(example_[size.places[0].first].sizes()[size.places[0].second]);
    // This one is not kept, since a model may fill a cache in its first call.
    const auto first = try_at(given);
    require(first.has_value(),
            "it fails on the example, in eval mode and with no autograd: ", last_error_);
    require(first && !first->results.empty(), "it returns no tensor");

    auto base = given, unseen = given;
    std::vector<CallTrace> traces;
    std::vector<std::string> labels;
    const auto keep = [&](const Sizes& sizes) {
      auto trace = try_at(sizes);
      if (!trace) return false;
      trace->results.clear();
      traces.push_back(std::move(*trace));
      labels.push_back(label_of(sizes));
      return true;
    };
    // With few rows the traces are quick. A size of 1 is special to LibTorch, so none is traced.
    for (std::size_t i = 0; i < free_.size(); ++i)
      base[i] = free_[i].is_batch || given[i] < 2 ? 2 : given[i];
    if (!keep(base)) keep(base = given);
    require(keep(base), "it fails when it is called a second time: ", last_error_);
    for (std::size_t i = 0; i < free_.size(); ++i) unseen[i] = explore(base, i, keep);

    auto merged = SizeFormulas::merge(traces, labels);
    relax_views(merged.graph);
    ArchiveWriter archive(merged, module_, input_names, free_);
    auto program = ProgramReader::read(archive.program, /*switches=*/false);
    for (std::size_t i = 0; i < program.sources.size() && program.sources[i].is_stored(); ++i)
      program.sources[i].tensor = archive.tensor(i);

    require_same_results(program, given);
    require_same_results(program, unseen);
    for (std::size_t i = 0; i < free_.size(); ++i) {
      auto sizes = base;
      sizes[i] = 1;
      require_same_results(program, sizes);
      // Far larger ones show a crop to a window, or a switch to working in chunks.
      std::optional<std::size_t> bytes = merged.bytes;
      for (sizes[i] = 2 * base[i] + 1; bytes && sizes[i] < largest_trial;
           sizes[i] = 4 * sizes[i] + 1) {
        bytes = require_same_results(program, sizes);
        if (bytes > trial_bytes) break;
      }
    }
    return archive;
  }

 private:
  /// A size is tried at larger and larger values, until it or the memory of a pass is past these.
  static constexpr std::int64_t largest_trial = 20'000;
  static constexpr std::size_t trial_bytes = std::size_t{32} << 20U;

  /// Has traces kept at three other values of one size, and returns a fourth that the model takes.
  std::int64_t explore(Sizes sizes, std::size_t i, c10::function_ref<bool(const Sizes&)> keep) {
    const auto start = sizes[i];
    std::set<std::int64_t> tried{start};
    int kept = 0;
    for (const auto step : Sizes{1, -start / 2 - 1, 3, -1, 6, -3, 9, -2, -8, 8, -start / 2, start,
                                 2 * start, 3 * start, 4 * start}) {
      sizes[i] = start + step;
      if (sizes[i] < 2 || !tried.insert(sizes[i]).second) continue;
      if (kept < 3) kept += keep(sizes) ? 1 : 0;
      else if (try_at(sizes)) return sizes[i];
    }
    fail("dimension ", free_[i].places[0].second, " of input ", free_[i].places[0].first,
         " is to vary, but at other sizes than ", start, " the model fails (", last_error_,
         "). If an input has its batch in another dimension, name that in .varying with .is_batch");
  }

  /// The example, cut short or repeated.
  Tensors inputs_at(const Sizes& sizes) const {
    auto inputs = example_;
    for (std::size_t i = 0; i < free_.size(); ++i) {
      for (const auto& [input, dimension] : free_[i].places) {
        auto& tensor = inputs[input];
        const auto picked = at::arange(sizes[i], tensor.options().dtype(at::kLong))
                                .remainder(tensor.sizes()[dimension]);
        tensor = tensor.index_select(static_cast<std::int64_t>(dimension), picked);
      }
    }
    return inputs;
  }

  std::string label_of(const Sizes& sizes) const {
    std::vector<std::string> shapes;
    for (const auto& input : inputs_at(sizes)) shapes.push_back(text_of(input.sizes()));
    return c10::Join(" and ", shapes);
  }

  CallTrace trace_at(const Sizes& sizes) {
    if (draws_) set_random_state(device_, random_);
    auto trace = CallTracer::trace(forward_, module_, inputs_at(sizes));
    draws_ |= trace.draws;
    return trace;
  }

  /// Nothing where the model itself fails.
  std::optional<CallTrace> try_at(const Sizes& sizes) {
    try {
      return trace_at(sizes);
    } catch (const Untraceable&) {
      throw;
    } catch (const c10::Error& error) {
      last_error_ = error.msg();
    } catch (const std::exception& error) {
      last_error_ = error.what();
    }
    return std::nullopt;
  }

  /// Returns the bytes of the pass's values, or nothing where the model itself fails.
  std::optional<std::size_t> require_same_results(const ExportedProgram& program,
                                                  const Sizes& sizes) {
    const auto expected = try_at(sizes);
    if (!expected) return std::nullopt;
    if (draws_) set_random_state(device_, random_);
    auto inputs = inputs_at(sizes);
    for (auto& input : inputs) input = input.clone();
    const auto is_close = [](const torch::Tensor& a, const torch::Tensor& b) {
      return a.sizes() == b.sizes() && a.dtype() == b.dtype() &&
             a.allclose(b, 1e-4, 1e-5, /*equal_nan=*/true);
    };
    std::string difference = "gives other results";
    try {
      if (std::ranges::equal(run_program(program, inputs, {device_}), expected->results, is_close))
        return expected->bytes;
    } catch (const c10::Error& error) {
      difference = "fails (" + error.msg() + ')';
    }
    fail("it branches on a size: at ", label_of(sizes), ", the graph of its other sizes ",
         difference);
  }

  const torch::nn::Module& module_;
  ModelFunction forward_;
  Tensors example_;
  std::vector<FreeSize> free_;
  torch::Device device_ = example_.front().device();
  State random_ = random_state(device_);
  bool draws_ = false;
  std::string last_error_;
};

}}}  // namespace torchloop::v1::detail
