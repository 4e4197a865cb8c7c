#pragma once

#include <memory>
#include <set>
#include <string>
#include <torchloop/checkpoint/saveable.hpp>
#include <torchloop/core/number.hpp>
#include <torchloop/core/partial_sums.hpp>
#include <torchloop/distributed/collectives.hpp>
#include <vector>

// A snapshot is the whole state of a run, under the keys that it has in a checkpoint file.

namespace torchloop { inline namespace v1 { namespace detail {

/// Parts under their keys, such as "model/net".
using Saveables = std::vector<std::pair<std::string, std::shared_ptr<Saveable>>>;

/// The first step of a save. All processes call this, and each gets the whole but for the others'
/// shards. The snapshot shares its tensors with the run, so it must be written, or copied, before
/// training goes on.
inline State take_snapshot(const Saveables& parts, const Collectives& collectives) {
  State snapshot, own;
  collectives.on_all([&] {
    for (const auto& [key, part] : parts) {
      State part_shared, part_own, shard;
      part->save(part_shared, part_own);
      snapshot.set(key, part_shared);
      own.set(key, part_own);
      part->save_shard(shard);
      snapshot.set(text_of("shard/", collectives.rank(), '/', key), shard);
    }
  });
  const auto ranks = collectives.all_gather(own);
  snapshot.set("ranks", ranks.size());
  for (std::size_t i = 0; i < ranks.size(); ++i) snapshot.set(text_of("rank/", i), ranks[i]);
  return snapshot;
}

/// What this process loads of a key, however many processes saved it.
inline SavedPart saved_part(const State& snapshot, const std::string& key,
                            const Collectives& collectives) {
  const auto ranks = snapshot.get<std::int64_t>("ranks");
  require_positive("checkpoint", "the number of ranks", ranks);
  const auto of_rank = [&](std::int64_t rank) {
    return snapshot.get<State>(text_of("rank/", rank, '/', key));
  };
  SavedPart part{.shared = snapshot.get<State>(key),
                 .own = of_rank(collectives.rank() % ranks),
                 .new_rank = collectives.rank() >= ranks};
  for (auto rank = collectives.rank(); rank < ranks; rank += collectives.size()) {
    part.inherited.push_back(of_rank(rank));
  }
  for (std::int64_t rank = 0; snapshot.contains("shard") && rank < ranks; ++rank)
    part.shards.push_back(snapshot.get<State>(text_of("shard/", rank, '/', key)));
  if (ranks != collectives.size()) part.own = with_partial_sums_of(part.own, part.inherited);
  return part;
}

/// Loads all parts on all processes, or fails on all with nothing changed.
inline void restore(const State& snapshot, const Saveables& parts, const Collectives& collectives) {
  Transaction transaction;
  try {
    collectives.on_all([&] {
      for (const auto& [key, part] : parts) {
        part->load(saved_part(snapshot, key, collectives), transaction);
      }
    });
  } catch (...) {
    transaction.roll_back();
    throw;
  }
  transaction.commit();
}

}}}  // namespace torchloop::v1::detail
