#pragma once

#include <torchloop/compiled.hpp>

#include "c/batches.hpp"
#include "c/checkpoints.hpp"

namespace bindings {

/// One long fit, whose batches the host hands in.
class Training {
 public:
  static constexpr auto name = "trainer";

  Training(const char* path, Settings settings, const tl::Group& group)
      : settings_(std::move(settings)),
        rt_({.device = settings_.device,
             .precision = settings_.precision,
             .group = group,
             .deterministic = settings_.deterministic}),
        network(loaded_on_all(path)),
        source_(std::filesystem::absolute(path)) {
    random_.start(rt_.device(), settings_.seed);
    rt_.track("seed", std::make_shared<KeptSeed>(KeptSeed{settings_.seed}));
    if (settings_.schedule) opt_.schedule(settings_.schedule);
    if (settings_.clip_norm) opt_.clip_norm(*settings_.clip_norm);
    if (settings_.clip_value) opt_.clip_value(*settings_.clip_value);
    if (settings_.replay_capacity > 0) {
      const auto seed = settings_.seed + static_cast<std::uint64_t>(rt_.rank());
      rt_.track("replay", replay_.emplace(tl::ReplayOptions{settings_.replay_capacity, seed}));
    }
    struct KeepsRun : tl::Callback {
      void on_setup(tl::Run& run) override { *kept = &run; }
      tl::Run** kept = nullptr;
    } keeper;
    keeper.kept = &run_;
    trainer_.add(keeper);
    if (settings_.progress) trainer_.add(tl::Progress());
    if (!settings_.csv.empty()) trainer_.add(tl::CsvLog(settings_.csv));
    if (!settings_.tensorboard.empty()) trainer_.add(tl::TensorBoardLog(settings_.tensorboard));
    first_turn_.unlock();
  }

  /// Each call is to hold one.
  [[nodiscard]] OwnRandom::Turn take_turn() { return random_.take_turn(); }
  bool has_other_ranks() const { return rt_.size() > 1; }

  double step(const GivenBatch& given) {
    const Tensors* batch = nullptr;
    on_all([&] {
      batch = &batches_.read(given);
      if (!std::ranges::all_of(*batch, is_surely_finite)) require_finite_loss(*batch);
    });
    const auto released = c10::make_scope_exit([&] { batches_.release(); });
    return update(*batch);
  }

  double evaluate(const GivenBatch& given) {
    double loss = 0, rows = 0;
    on_all([&] {
      const auto& batch = batches_.read(given);
      if (batch[0].size(0) == 0) return;
      loss = loss_in_eval_mode(batch);
      rows = static_cast<double>(batch[0].size(0));
    });
    return mean_over_ranks(loss, rows);
  }

  void push(const GivenBatch& given) {
    const auto& batch = batches_.read(given);
    const auto is_harmless = [](const auto& tensor) {
      return tensor.is_floating_point() && is_surely_finite(tensor);
    };
    if (batch[0].size(0) > 0) {
      // A NaN or a wrong index would stay in the buffer, and fail whenever it is drawn.
      if (!std::ranges::all_of(batch, is_harmless)) require_finite_loss(batch);
      replay().push(batch);
    }
    batches_.release();
    has_pushed_ = true;
  }

  double train() {
    const auto stored = replay().size();
    require(rt_.sum(static_cast<double>(stored)) > 0,
            "the replay buffer is empty; push samples first");
    return update(stored > 0 ? replay().sample(settings_.replay_batch_size)
                             : Tensors{at::empty({0})});
  }

  tl_counts counts() const {
    return {opt_.updates(), run_ != nullptr ? run_->batches() : 0,
            run_ != nullptr ? run_->samples() : 0, replay_ ? replay_->size() : 0};
  }

  void keep(const char* key, const tl_array* array) {
    require(key != nullptr && array != nullptr, "keep needs a name and an array");
    require(!has_started_, "keep must come before resume and the first step");
    require(settings_.save_every == 0,
            "only the program knows when its arrays are ready for a checkpoint. Leave "
            "\"checkpoints.every_updates\" out, and call save");
    const auto kept = std::make_shared<KeptArray>(KeptArray{key, *array, rt_.device(), rt_.size()});
    tl::State trial;
    kept->save(trial);
    rt_.track(std::string("host.") + key, kept);
  }

  bool resume() {
    require(!settings_.directory.empty(), "resume needs the setting \"checkpoints.directory\"");
    require(!has_started_ && !has_pushed_, "resume must come before the first step, push or save");
    const auto before = has_checkpoints();
    start(/*resumes=*/true);
    return before;
  }

  void save() {
    require(!settings_.directory.empty(), "save needs the setting \"checkpoints.directory\"");
    in_fit([&] {
      checkpoints_->is_asked = true;
      run_->save();
      trainer_.finished();
    });
  }

  void write_model(const char* given) const {
    require(given != nullptr, "the path is null");
    const std::filesystem::path path(given);
    require(path.extension() == ".pt2" || path.extension() == ".pt" ||
                path.extension() == ".safetensors",
            given, " must end in .pt2, .pt or .safetensors");
    require_no_divergence();
    require_finite_weights(rt_);
    tl::SaveModelOptions options{.batch_varies = network.inputs[0].shape[0] < 0};
    for (std::size_t i = 0; i < network.inputs.size(); ++i) {
      for (std::size_t d = 1; d < network.inputs[i].shape.size(); ++d) {
        if (network.inputs[i].shape[d] < 0) options.varying.push_back({i, d});
      }
    }
    rt_.on_rank_zero([&] {
      std::error_code is_new;
      require(!std::filesystem::equivalent(path, source_, is_new), given,
              " is the trainer's own archive, and a written model cannot be trained. Choose "
              "another name");
      if (path.extension() == ".pt2")
        tl::save_model(network.model, network.example_like(nullptr), path, options);
      else tl::save_weights(network.model, path);
    });
  }

 private:
  /// A failure on one rank is one on all, so that none waits for it.
  template <class Work>
  void on_all(const Work& work) const {
    if (rt_.size() == 1) return work();
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    const auto failed = rt_.sum(failure ? 1 : 0);
    if (failure) std::rethrow_exception(failure);
    require(failed == 0, "this call has failed on ", failed,
            " of the other ranks, whose messages have the cause");
  }

  Network loaded_on_all(const char* path) const {
    std::unique_ptr<Network> loaded;
    on_all([&] { loaded = std::make_unique<Network>(rt_, path, settings_); });
    return std::move(*loaded);
  }

  const tl::ReplayBuffer<Tensors>& replay() const {
    if (!replay_)
      throw tl::Failure("push and train need the setting \"replay\": {\"capacity\": 100000}");
    return *replay_;
  }

  /// Of several outputs, the sum of their losses.
  torch::Tensor loss_of(const Tensors& batch) const {
    const auto targets = batch.begin() + std::ssize(network.inputs);
    const auto outputs = network.model(Tensors(batch.begin(), targets));
    if (network.has_own_loss) return outputs[0].mean();
    torch::Tensor total;
    const auto& kind = settings_.loss;
    for (auto output = outputs.begin(); const auto& target : std::span(targets, batch.end())) {
      const auto loss = kind == "mse"     ? tl::mse(*output, target)
                        : kind == "mae"   ? tl::mae(*output, target)
                        : kind == "huber" ? at::huber_loss(*output, target)
                        : kind == "cross_entropy"
                            ? tl::cross_entropy(*output, target)
                            : at::binary_cross_entropy_with_logits(*output, target);
      total = total.defined() ? total + loss : loss;
      ++output;
    }
    return total;
  }

  double loss_in_eval_mode(Tensors batch) const {
    for (auto& tensor : batch)
      tensor = tensor.to(rt_.device(), /*non_blocking=*/false, /*copy=*/true);
    const auto scope = rt_.evaluating();
    return loss_of(batch).item<double>();
  }

  /// The model itself decides, since it may mask a NaN.
  void require_finite_loss(const Tensors& batch) const {
    require(std::isfinite(loss_in_eval_mode(batch)),
            "the arrays have a NaN or an infinity, or give a loss that is one");
  }

  void take_step(tl::Step& step, const Tensors& batch) const {
    if (step.samples() == 0) return;
    const auto loss = loss_of(batch);
    step.minimize(opt_, loss);
    step.mean("loss", loss);
    latest_loss_.copy_(loss.detach());
  }

  bool has_checkpoints() const {
    std::error_code no_folder;
    const auto is_checkpoint = [](const auto& entry) {
      return entry.path().filename().string().starts_with("checkpoint-") &&
             entry.path().extension() == ".safetensors";
    };
    return rt_.sum(rt_.rank() == 0 && std::ranges::any_of(std::filesystem::directory_iterator(
                                                              settings_.directory, no_folder),
                                                          is_checkpoint)
                       ? 1
                       : 0) > 0;
  }

  void start(bool resumes) {
    if (checkpoints_ == nullptr && !settings_.directory.empty()) {
      require(resumes || !has_checkpoints(), settings_.directory,
              " already holds checkpoints. Call resume first to go on from them, or choose another "
              "directory");
      const auto every = settings_.save_every > 0 ? settings_.save_every : never;
      checkpoints_ = &trainer_.add(HostCheckpoints({.directory = settings_.directory,
                                                    .every_updates = every,
                                                    .keep = settings_.keep,
                                                    .resume = true}));
    }
    require(resumes || has_started_ || !has_failed_to_resume_,
            "resume has failed, so nothing can be trained or saved until it succeeds");
    has_failed_to_resume_ = resumes;
    const bool logs =
        settings_.progress || !settings_.csv.empty() || !settings_.tensorboard.empty();
    trainer_.begin(logs ? settings_.log_every : never, {.updates = never});
    trainer_.finished();
    has_started_ = is_in_fit_ = true;
  }

  /// A failure ends the fit at its last update, and the next call goes on from there.
  template <class Work>
  void in_fit(const Work& work) {
    require_no_divergence();
    if (!is_in_fit_) start(/*resumes=*/false);
    is_in_fit_ = false;
    work();
    is_in_fit_ = true;
  }

  double update(const Tensors& batch) {
    const auto rows = static_cast<double>(batch[0].size(0));
    if (rows == 0 && rt_.size() == 1) return 0;
    double loss = 0;
    in_fit([&] {
      trainer_.step(batch);
      if (rows > 0)
        loss = latest_loss_.is_cpu() && latest_loss_.scalar_type() == at::kFloat
                   ? *static_cast<const float*>(latest_loss_.const_data_ptr())
                   : latest_loss_.item<double>();
      loss = mean_over_ranks(loss, rows);
      // These two have skipped such an update.
      has_diverged_ = !std::isfinite(loss) && !settings_.clip_norm &&
                      settings_.precision != tl::Precision::fp16;
      require_no_divergence();
      if (settings_.save_every > 0) trainer_.finished();
    });
    return loss;
  }

  void require_no_divergence() const {
    require(!has_diverged_, "the loss is not finite", advice_on_divergence);
  }

  double mean_over_ranks(double loss, double rows) const {
    if (rt_.size() == 1) return loss;
    const auto sums = rt_.sum(torch::tensor({loss * rows, rows}, at::kDouble));
    const auto own = sums.accessor<double, 1>();
    return own[1] > 0 ? own[0] / own[1] : 0;
  }

  static constexpr std::int64_t never = INT64_MAX / 4;

  OwnRandom random_;
  OwnRandom::Turn first_turn_ = random_.take_turn();
  Settings settings_;
  tl::Runtime rt_;

 public:
  Network network;

 private:
  std::filesystem::path source_;
  tl::Optimizer opt_ = settings_.optimizer(rt_, network.model->parameters());
  std::optional<tl::ReplayBuffer<Tensors>> replay_;
  torch::Tensor latest_loss_ = at::zeros(
      {},
      at::device(rt_.device())
          .dtype(at::promote_types(at::kFloat, network.model->parameters().at(0).scalar_type())));
  BatchReader batches_{network, /*classifies=*/settings_.loss == "cross_entropy"};
  tl::Run* run_ = nullptr;
  HostCheckpoints* checkpoints_ = nullptr;
  bool has_started_ = false, is_in_fit_ = false, has_pushed_ = false, has_failed_to_resume_ = false,
       has_diverged_ = false;
  tl::Trainer<Tensors> trainer_{rt_, tl::compiled(std::bind_front(&Training::take_step, this))};
};

}  // namespace bindings
