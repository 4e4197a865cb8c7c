#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <torchloop/io/checkpoint_file.hpp>
#include <torchloop/runtime/optimizer_snapshot.hpp>
#include <torchloop/runtime/parts.hpp>
#include <vector>

// Turns a runtime's parts into the named tensors of a checkpoint, and back.

namespace torchloop { inline namespace v1 { namespace detail {

/// All processes call this, and each gets the whole.
inline State snapshot(const Parts& parts) {
  auto& site = *parts.site;
  site.align_once();
  State state;
  State own;
  site.collectives.on_all([&] {
    for (const auto& [name, module] : site.models) {
      for (const auto& [key, tensor] : without_ties(weights_of(*module))) {
        state.set(c10::str("model/", name, '/', key), tensor);
      }
    }
    for (const auto& updater : parts.optimizers) {
      state.set("optimizer/" + updater->name, saved_optimizer(*updater));
    }
    own.set("random", random_state(site.device));
    for (const auto& tracked : parts.tracked) own.set("tracked/" + tracked.name, tracked.save());
    for (std::size_t i = 0; i < parts.trainers.size(); ++i) {
      const auto trainer = parts.trainers[i].lock();
      if (!trainer) continue;
      const auto saved = trainer->save();
      state.set(c10::str("trainer/", i), saved.shared);
      own.set(c10::str("trainer/", i), saved.ranks.front());
    }
  });
  const auto ranks = site.collectives.all_gather(own);
  state.set("ranks", ranks.size());
  for (std::size_t i = 0; i < ranks.size(); ++i) state.set(c10::str("rank/", i), ranks[i]);
  return state;
}

/// The names that follow `prefix` and a slash.
inline std::set<std::string> names_below(const State& state, const std::string& prefix) {
  std::set<std::string> names;
  const auto inner = state.get<State>(prefix);
  for (const auto& entry : inner.tensors()) {
    names.insert(entry.first.substr(0, entry.first.find('/')));
  }
  return names;
}

/// Checks a whole checkpoint before it changes anything.
class Restorer {
 public:
  /// Unless `whole`, the checkpoint may have parts that the runtime lacks.
  Restorer(Parts& parts, const State& state, bool whole)
      : parts_(parts),
        site_(*parts.site),
        state_(state),
        whole_(whole),
        ranks_(state.get<std::int64_t>("ranks")) {
    require_positive("checkpoint", "the number of ranks", ranks_);
    own_ = state.get<State>(c10::str("rank/", site_.collectives.rank() % ranks_));
  }

  void run() {
    try {
      site_.collectives.on_all([&] {
        prepare_models_and_optimizers();
        load_random_state();
        load_tracked();
        load_trainers();
      });
    } catch (...) {
      for (auto undo = undo_.rbegin(); undo != undo_.rend(); ++undo) (*undo)();
      throw;
    }
    for (const auto& commit : commits_) commit();
  }

 private:
  void compare_names(const char* kind, std::set<std::string> saved,
                     const std::vector<std::string>& wanted) const {
    for (const auto& name : wanted) {
      require(saved.contains(name), "checkpoint: it has no ", kind, " \"", name, '"',
              saved.empty() ? "" : "; it has: " + c10::Join(", ", saved));
    }
    for (const auto& name : wanted) saved.erase(name);
    require(!whole_ || saved.empty(), "checkpoint: this program lacks its ", kind, ": ",
            c10::Join(", ", saved));
  }

  void prepare_models_and_optimizers() {
    std::vector<std::string> models, optimizers;
    for (const auto& [name, module] : site_.models) {
      if (!weights_of(*module).empty()) models.push_back(name);
    }
    for (const auto& updater : parts_.optimizers) optimizers.push_back(updater->name);
    compare_names("model", names_below(state_, "model"), models);
    compare_names("optimizer", names_below(state_, "optimizer"), optimizers);

    for (const auto& [name, module] : site_.models) {
      auto copies = match_weights(weights_of(*module),
                                  as_if_stored(state_.get<State>("model/" + name).tensors()),
                                  c10::str("checkpoint: model \"", name, "\" does not match"));
      commits_.emplace_back([copies = std::move(copies)] { copies.run(); });
    }
    for (const auto& updater : parts_.optimizers) {
      commits_.push_back(
          prepare_optimizer(*updater, state_.get<State>("optimizer/" + updater->name)));
    }
  }

  void load_random_state() {
    undo_.emplace_back([device = site_.device, before = random_state(site_.device)] {
      set_random_state(device, before);
    });
    set_random_state(site_.device, own_.get<State>("random"));
    if (site_.collectives.rank() >= ranks_)
      fork_random_state(site_.device, site_.collectives.rank());
    commits_.emplace_back([this] { site_.forked = true; });
  }

  // A user's `load` cannot be checked beforehand, so these two are loaded now and taken back later.
  void load_tracked() {
    std::vector<std::string> names;
    names.reserve(parts_.tracked.size());
    for (const auto& tracked : parts_.tracked) names.push_back(tracked.name);
    compare_names("tracked object", names_below(own_, "tracked"), names);
    for (const auto& tracked : parts_.tracked) {
      undo_.emplace_back([&tracked, before = host_copy(tracked.save())] { tracked.load(before); });
      tracked.load(own_.get<State>("tracked/" + tracked.name));
    }
  }

  void load_trainers() {
    std::map<std::size_t, TrainerState> unclaimed;
    for (const auto& name : names_below(state_, "trainer")) {
      TrainerState saved{state_.get<State>("trainer/" + name), {}};
      for (std::int64_t rank = 0; rank < ranks_; ++rank) {
        saved.ranks.push_back(state_.get<State>(c10::str("rank/", rank, "/trainer/", name)));
      }
      const std::size_t number = std::stoul(name);
      const auto trainer =
          number < parts_.trainers.size() ? parts_.trainers[number].lock() : nullptr;
      if (!trainer) {
        unclaimed[number] = std::move(saved);
        continue;
      }
      auto before = trainer->save();
      before.shared = host_copy(before.shared);
      before.ranks.resize(static_cast<std::size_t>(site_.collectives.size()),
                          State(before.ranks.front()));
      undo_.emplace_back([trainer, before] { trainer->load(before); });
      trainer->load(saved);
    }
    commits_.emplace_back([this, unclaimed] { parts_.unclaimed = unclaimed; });
  }

  Parts& parts_;
  Site& site_;
  const State& state_;
  bool whole_;
  std::int64_t ranks_;
  State own_;
  std::vector<std::function<void()>> commits_, undo_;
};

inline void save_checkpoint(const Parts& parts, const std::filesystem::path& path) {
  const auto state = snapshot(parts);
  parts.site->collectives.on_rank_zero([&] { write_checkpoint(path, state); });
}

inline void load_checkpoint(Parts& parts, const std::filesystem::path& path) {
  State state;
  parts.site->collectives.on_all([&] { state = read_checkpoint(path); });
  Restorer(parts, state, /*whole=*/false).run();
}

}}}  // namespace torchloop::v1::detail
