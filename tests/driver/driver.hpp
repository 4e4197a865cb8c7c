#pragma once

#include <torch/torch.h>

#include <fstream>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <torchloop/torchloop.hpp>

#include "tests/support/simulated_capture.hpp"

namespace tl = torchloop;

namespace driver {

namespace nn = torch::nn;
using torch::Tensor;

struct Arguments {
  std::string text(const std::string& name, const std::string& otherwise = "") const {
    return values.contains(name) ? values.at(name) : otherwise;
  }
  std::int64_t number(const std::string& name, std::int64_t otherwise = 0) const {
    return values.contains(name) ? std::stoll(values.at(name)) : otherwise;
  }
  std::filesystem::path path(const std::string& name) const { return values.at(name); }

  std::map<std::string, std::string> values;
};

using Commands = std::map<std::string, std::function<void(const Arguments&)>>;

Commands file_commands();
Commands run_commands();
Commands group_commands();
Commands program_commands();
Commands share_commands();
Commands science_commands();
Commands exported_commands();
Commands large_commands();

/// The group that `engine=` asks for.
tl::Group join(const Arguments& arguments);

/// The step, captured under `capture=1` and compiled under `compile=1`.
template <class B>
std::function<void(tl::Step&, B)> as_asked(const Arguments& arguments,
                                           const std::function<void(tl::Step&, B)>& step) {
  if (arguments.number("compile") != 0) return simulated::compiled(step);
  return arguments.number("capture") != 0 ? simulated::captured(step) : step;
}

inline nlohmann::json as_json(const tl::History& history) {
  auto records = nlohmann::json::array();
  for (const auto& record : history.records()) {
    records.push_back({record.name, record.epoch, record.updates, record.value});
  }
  return records;
}

/// Leaves a process's results as `out`/NAME.json and its weights as `out`/NAME.safetensors.
inline void report(const Arguments& arguments, std::int64_t name, const nlohmann::json& results,
                   const nn::Module& model) {
  const auto stem = (arguments.path("out") / std::to_string(name)).string();
  tl::save_weights(model, stem + ".safetensors");
  std::ofstream(stem + ".json") << results;
}

}  // namespace driver
