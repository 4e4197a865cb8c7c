#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <torchloop/core/state.hpp>
#include <torchloop/core/weights.hpp>
#include <torchloop/io/unread.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Copies that are known to fit, and that have not been made yet.
struct Assignments {
  void run() const {
    for (const auto& [tensor, read] : list) overwrite(tensor, read());
  }
  std::vector<std::pair<torch::Tensor, std::function<torch::Tensor()>>> list;
};

inline std::vector<Stored> as_if_stored(const auto& named_tensors) {
  std::vector<Stored> stored;
  stored.reserve(named_tensors.size());
  for (const auto& named : named_tensors) {
    torch::Tensor tensor = named.second;
    stored.push_back({named.first, tensor.scalar_type(), tensor.sizes().vec(),
                      [tensor] { return values_of(tensor); }});
  }
  return stored;
}

inline std::string listed(std::string_view title, std::vector<std::string> items) {
  constexpr std::size_t most = 20;
  const auto count = items.size();
  if (count == 0) return "";
  items.resize(std::min(count, most));
  return text_of("\n  ", title, ": ", c10::Join(", ", items),
                 count > most ? text_of(", and ", count - most, " more") : "");
}

/// A prefix such as "module." that turns at least half of `bare` into keys of `prefixed`.
inline std::string prefix_between(const std::vector<std::string>& prefixed,
                                  const std::vector<std::string>& bare) {
  const std::set<std::string_view> wanted(bare.begin(), bare.end());
  std::map<std::string_view, std::size_t> votes;
  for (const std::string_view key : prefixed) {
    auto dot = key.find('.');
    for (int depth = 0; depth < 8 && dot != key.npos; ++depth, dot = key.find('.', dot + 1)) {
      if (wanted.contains(key.substr(dot + 1))) ++votes[key.substr(0, dot + 1)];
    }
  }
  const auto best = std::ranges::max_element(votes, {}, &decltype(votes)::value_type::second);
  return best != votes.end() && 2 * best->second >= bare.size() ? std::string(best->first) : "";
}

inline std::string prefix_hint(const std::vector<std::string>& missing,
                               const std::vector<std::string>& unexpected) {
  if (const auto prefix = prefix_between(unexpected, missing); !prefix.empty()) {
    return "\n  The given keys start with \"" + prefix + "\"; .rename can take that off.";
  }
  if (const auto prefix = prefix_between(missing, unexpected); !prefix.empty()) {
    return "\n  The model's keys start with \"" + prefix + "\"; .rename can add that.";
  }
  return "";
}

inline bool converts(torch::Dtype from, torch::Dtype to) {
  // Older PyTorch kept masks as bytes, so all integer types count as one kind.
  return c10::isFloatingType(from) == c10::isFloatingType(to) &&
         c10::isComplexType(from) == c10::isComplexType(to);
}

inline bool same_values(const Stored& a, const Stored& b) {
  return a.dtype == b.dtype && bytes_of(as_stored(a.read())) == bytes_of(as_stored(b.read()));
}

/// Pairs a model's weights with stored ones, or fails with all that does not fit, after `title`.
inline Assignments match_weights(const NamedTensors& weights, const std::vector<Stored>& stored,
                                 const std::string& title) {
  std::map<std::string, torch::Tensor> by_name(weights.begin(), weights.end());
  std::map<std::string, const Stored*> source_of;  // by identity, so one name serves a tied weight
  std::vector<std::string> missing, unexpected, wrong;
  Assignments assignments;
  for (const auto& given : stored) {
    const auto found = by_name.find(given.name);
    if (found == by_name.end()) {
      unexpected.push_back(given.name);
      continue;
    }
    const auto& tensor = found->second;
    const auto [source, first] = source_of.try_emplace(identity_of(tensor), &given);
    if (tensor.sizes() != given.shape) {
      wrong.push_back(text_of(given.name, " has shape ", c10::IntArrayRef(given.shape),
                              " where the model has ", tensor.sizes()));
    } else if (!converts(given.dtype, tensor.scalar_type())) {
      wrong.push_back(
          text_of(given.name, " is ", given.dtype, " where the model has ", tensor.scalar_type()));
    } else if (first) {
      assignments.list.emplace_back(tensor, given.read);
    } else if (source->second->shape == given.shape && !same_values(*source->second, given)) {
      wrong.push_back(text_of(given.name, " differs from ", source->second->name,
                              ", to which the model ties it"));
    }
  }
  for (const auto& [name, tensor] : weights) {
    // PyTorch, too, accepts files from before it had this counter.
    if (!source_of.contains(identity_of(tensor)) && !name.ends_with("num_batches_tracked")) {
      missing.push_back(name);
    }
  }
  if (missing.empty() && unexpected.empty() && wrong.empty()) return assignments;
  fail(title, listed("missing", missing), listed("unexpected", unexpected), listed("wrong", wrong),
       prefix_hint(missing, unexpected));
}

}}}  // namespace torchloop::v1::detail
