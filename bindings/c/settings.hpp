#pragma once

#include <fstream>
#include <locale>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "c/boundary.hpp"

namespace bindings {

/// One object of the JSON settings. It knows which names it was asked for, and so which are
/// unknown.
class Section {
 public:
  /// `source` is JSON text, a file's path, or null.
  static Section read(const char* source) {
    std::string text = source != nullptr && *source != 0 ? source : "{}", name = "the text";
    if (text.find('{') == std::string::npos) {
      std::ifstream file(name = text, std::ios::binary);
      std::error_code error;
      require(file && std::filesystem::is_regular_file(name, error), "settings: cannot read ",
              name);
      require(std::filesystem::file_size(name) <= most_bytes, "settings: ", name,
              " is past the limit of ", most_bytes, " bytes");
      text.assign(std::istreambuf_iterator<char>(file), {});
    }
    require(text.find('\0') == std::string::npos, "settings: ", name, " is not in UTF-8");
    std::vector<std::set<std::string>> names;
    const auto no_name_twice = [&](int depth, Json::parse_event_t event, const Json& found) {
      require(depth < 8, "settings: ", name, " is nested too deeply");
      if (event == Json::parse_event_t::object_start) names.emplace_back();
      if (event == Json::parse_event_t::object_end) names.pop_back();
      require(
          event != Json::parse_event_t::key || names.back().insert(found.get<std::string>()).second,
          "settings: ", name, " has ", found, " twice");
      return true;
    };
    try {
      return {Json::parse(text, no_name_twice, /*allow_exceptions=*/true, /*ignore_comments=*/true),
              ""};
    } catch (const Json::exception& error) {
      const std::string_view cause = error.what();
      throw tl::Failure(
          c10::str("settings: ", name, " is no JSON:", cause.substr(cause.find(']') + 1)));
    }
  }

  bool is_empty() const { return json_.empty(); }

  /// Sets `value` if the setting is there, and says whether it is.
  template <class T>
  bool get(const std::string& name, T& value) {
    const auto* found = find(name);
    if (found != nullptr) value = converted<T>(name, *found);
    return found != nullptr;
  }

  /// Null turns it off.
  void get(const std::string& name, std::optional<double>& value) {
    const auto* found = find(name);
    if (found != nullptr && !found->is_null()) value = converted<double>(name, *found);
  }

  /// The first of `choices` is the default.
  std::string choice(const std::string& name, const std::vector<std::string>& choices) {
    auto chosen = choices.front();
    get(name, chosen);
    require(std::ranges::count(choices, chosen) > 0, "settings: \"", path_, name, "\" is \"",
            chosen, "\"; did you mean \"", nearest(chosen, choices), "\"? It can be ",
            c10::Join(", ", choices));
    return chosen;
  }

  /// Has `read` take an inner object, which may be absent. A string stands for its "type".
  void section(const std::string& name, const std::function<void(Section&)>& read) {
    const auto* found = find(name);
    Section inner(found == nullptr || found->is_null() ? Json::object()
                  : found->is_string()                 ? Json{{"type", *found}}
                                                       : *found,
                  path_ + name + '.');
    read(inner);
    inner.require_all_known();
  }

  void require_all_known() const {
    for (const auto& [name, value] : json_.items()) {
      require(std::ranges::count(known_, name) > 0, "settings: \"", path_, name,
              "\" is unknown; did you mean \"", path_, nearest(name, known_),
              "\"? Here there can be ", c10::Join(", ", known_));
    }
  }

 private:
  using Json = nlohmann::json;

  static constexpr std::uintmax_t most_bytes = 1 << 20;

  Section(Json json, std::string path) : json_(std::move(json)), path_(std::move(path)) {
    require(json_.is_object(),
            "settings: ", path_.empty() ? "they" : '"' + path_.substr(0, path_.size() - 1) + '"',
            " must be an object, in braces");
  }

  const Json* find(const std::string& name) {
    known_.push_back(name);
    const auto found = json_.find(name);
    return found == json_.end() ? nullptr : &*found;
  }

  template <class T>
  T converted(const std::string& name, const Json& json) const {
    const auto expect = [&](bool is, const char* kind) {
      require(is, "settings: \"", path_, name, "\" must be ", kind, ", and is ", json);
    };
    if constexpr (std::same_as<T, bool>) {
      expect(json.is_boolean(), "true or false");
    } else if constexpr (std::integral<T>) {
      const double number = json.is_number() ? json.get<double>() : -1;
      expect(number >= 0 && number < 9e18 && number == std::floor(number),
             "a whole number that is not negative");
    } else if constexpr (std::same_as<T, double>) {
      expect(json.is_number(), "a number");
    } else if constexpr (std::same_as<T, std::string>) {
      expect(json.is_string(), "a string");
    } else {
      expect(json.is_array() && json.size() == 2 && json[0].is_number() && json[1].is_number(),
             "a list of two numbers");
    }
    return json.get<T>();
  }

  /// By the number of letters to change.
  static std::string nearest(const std::string& word, const std::vector<std::string>& names) {
    return std::ranges::min(names, {}, [&](const std::string& name) {
      std::vector<std::size_t> costs(name.size() + 1);
      std::iota(costs.begin(), costs.end(), 0);
      for (const char letter : word.substr(0, 100)) {
        auto diagonal = costs[0]++;
        for (std::size_t i = 1; i < costs.size(); ++i)
          diagonal = std::exchange(
              costs[i],
              std::min(
                  {costs[i] + 1, costs[i - 1] + 1,
                   diagonal +
                       (std::tolower(letter, std::locale::classic()) != name[i - 1] ? 1U : 0U)}));
      }
      return word == "learning_rate" && name == "lr" ? 0 : costs.back();
    });
  }

  Json json_;
  std::string path_;
  std::vector<std::string> known_;
};

struct Settings {
  explicit Settings(const char* source) {
    auto all = Section::read(source);
    all.get("device", device);
    const auto type = all.choice("precision", {"fp32", "bf16", "fp16"});
    precision = type == "bf16"   ? tl::Precision::bf16
                : type == "fp16" ? tl::Precision::fp16
                                 : tl::Precision::fp32;
    all.get("weights", weights);
    all.get("seed", seed);
    all.get("deterministic", deterministic);
    all.get("timeout", timeout);
    loss = all.choice("loss", {"mse", "mae", "huber", "cross_entropy",
                               "binary_cross_entropy_with_logits", "model"});
    all.section("optimizer", [&](Section& own) { read_optimizer(own); });
    all.section("schedule", [&](Section& own) { read_schedule(own); });
    all.get("clip_norm", clip_norm);
    all.get("clip_value", clip_value);
    all.section("replay", [&](Section& own) {
      own.get("capacity", replay_capacity);
      own.get("batch_size", replay_batch_size);
      require(own.is_empty() || (replay_capacity > 0 && replay_batch_size > 0),
              "settings: \"replay\" needs a capacity and a batch_size above 0");
    });
    all.section("checkpoints", [&](Section& own) {
      own.get("directory", directory);
      own.get("every_updates", save_every);
      own.get("keep", keep);
      require(own.is_empty() || (!directory.empty() && keep > 0),
              "settings: \"checkpoints\" needs a directory, and must keep one or more");
    });
    all.section("logs", [&](Section& own) {
      own.get("every_steps", log_every);
      own.get("csv", csv);
      own.get("tensorboard", tensorboard);
      own.get("progress", progress);
      require(log_every > 0, "settings: \"logs.every_steps\" must be above 0");
    });
    all.require_all_known();
  }

  std::string device = "auto", weights, loss, directory, csv, tensorboard;
  tl::Precision precision;
  std::uint64_t seed = 0;
  bool deterministic = false, progress = false;
  double timeout = 600;
  std::function<tl::Optimizer(const tl::Runtime&, const std::vector<torch::Tensor>&)> optimizer;
  tl::Schedule schedule;
  std::optional<double> clip_norm, clip_value;
  std::int64_t replay_capacity = 0, replay_batch_size = 64, save_every = 0, keep = 2,
               log_every = 1000;

 private:
  template <class Kind>
  void read_options(Section& own) {
    typename Kind::Options options;
    own.get("lr", options.lr);
    own.get("weight_decay", options.weight_decay);
    if constexpr (std::same_as<Kind, tl::SGD>) {
      own.get("momentum", options.momentum);
      own.get("dampening", options.dampening);
      own.get("nesterov", options.nesterov);
    } else {
      own.get("betas", options.betas);
      own.get("eps", options.eps);
      own.get("amsgrad", options.amsgrad);
    }
    optimizer = [options](const tl::Runtime& rt, const auto& trained) {
      return rt.optimizer<Kind>("opt", trained, options);
    };
  }

  void read_optimizer(Section& own) {
    const auto type = own.choice("type", {"adam", "adamw", "sgd"});
    type == "adam"    ? read_options<tl::Adam>(own)
    : type == "adamw" ? read_options<tl::AdamW>(own)
                      : read_options<tl::SGD>(own);
  }

  void read_schedule(Section& own) {
    const auto type =
        own.choice("type", {"constant", "cosine", "linear", "step_decay", "one_cycle"});
    const auto needed = [&](const char* name) {
      std::int64_t number = 0;
      require(own.get(name, number), "settings: a ", type, " schedule needs \"schedule.", name,
              '"');
      return number;
    };
    if (type == "cosine" || type == "linear") {
      tl::DecayOptions options;
      own.get("floor", options.floor);
      options.updates = needed("updates");
      schedule = type == "cosine" ? tl::cosine(options) : tl::linear(options);
    } else if (type == "step_decay") {
      tl::StepDecayOptions options{.every = needed("every")};
      own.get("factor", options.factor);
      schedule = tl::step_decay(options);
    } else if (type == "one_cycle") {
      schedule = tl::one_cycle({.updates = needed("updates")});
    }
    if (std::int64_t updates = 0; own.get("warmup", updates))
      schedule = tl::warmup(updates, schedule ? schedule : tl::constant());
  }
};

}  // namespace bindings
