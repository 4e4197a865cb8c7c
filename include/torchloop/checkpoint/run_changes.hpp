#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <torchloop/checkpoint/settings.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Tells the settings that a run changed while it trained from those that the program made.
///
/// A program that resumes makes its own settings again, and may make them differently. What a
/// callback changed in an earlier epoch it does not do again, so that goes into checkpoints.
class RunChanges {
 public:
  RunChanges(const Replica& replica, const std::vector<std::shared_ptr<Updater>>& optimizers)
      : replica_(replica), optimizers_(optimizers) {}

  bool watching() const { return before_.has_value(); }

  /// What changes from now until `stop_watching` is the run's doing.
  void start_watching() { before_ = note_changes(); }

  /// Before `on_fit_begin`. What that hook changes counts only once the fit has ended: a fit that
  /// resumes runs the hook again, but one that is passed over does not.
  void note_fit_start() { at_fit_start_ = current(); }

  void stop_watching() {
    note_changes();
    before_ = std::exchange(at_fit_start_, std::nullopt);
    if (before_) note_changes();
    before_.reset();
  }

  /// The present values of all that the run has ever changed. Outside a trainer's own saves, a mode
  /// may be that of an evaluation which is under way, so modes go only `with_modes`.
  State saved(bool with_modes) {
    State state;
    if (!watching() && changed_.empty()) return state;
    for (const auto& [name, value] : note_changes(with_modes)) {
      if (changed_.contains(name) && (with_modes || !is_mode(name))) state.set(name, value);
    }
    return state;
  }

  /// Gives the saved settings their values. Returns the name of one that cannot be set, or none.
  std::string load(const State& saved) {
    if (saved.tensors().empty()) return {};
    auto wanted = current();
    for (const auto& entry : saved.tensors()) {
      wanted[entry.first] = saved.get<double>(entry.first);
      changed_.insert(entry.first);
    }
    visit_settings(replica_, optimizers_,
                   [&](const std::string& name, double) { return wanted.at(name); });
    for (const auto& [name, value] : current()) {
      if (value != wanted.at(name)) return name;
    }
    return {};
  }

 private:
  static bool is_mode(const std::string& name) { return name.starts_with("training/"); }

  Settings current() const {
    Settings settings;
    visit_settings(replica_, optimizers_,
                   [&](const std::string& name, double value) { return settings[name] = value; });
    return settings;
  }

  /// Returns the present settings.
  Settings note_changes(bool with_modes = true) {
    auto now = current();
    if (!before_) return now;
    for (const auto& [name, value] : *before_) {
      const auto found = now.find(name);
      if (found != now.end() && found->second != value && (with_modes || !is_mode(name))) {
        changed_.insert(name);
      }
    }
    return now;
  }

  const Replica& replica_;
  const std::vector<std::shared_ptr<Updater>>& optimizers_;
  std::optional<Settings> before_, at_fit_start_;
  std::set<std::string> changed_;
};

}}}  // namespace torchloop::v1::detail
