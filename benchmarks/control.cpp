// What a control loop does: a whole job of soft actor-critic, and one row through a policy.

#include <c10/util/ScopeExit.h>
#include <torch/torch.h>

#include <torchloop/compiled.hpp>
#include <torchloop/predictor.hpp>
#include <torchloop/torchloop.hpp>

#ifdef TORCHLOOP_WITH_ONNXRUNTIME
#include <onnxruntime_cxx_api.h>
#endif

#include "benchmarks/cases.hpp"
#include "benchmarks/workloads.hpp"
#include "examples/sac/agent.hpp"
#include "examples/sac/pendulum.hpp"

namespace bench {
namespace {

using example::Experience;
using example::Pendulum;

constexpr std::int64_t sac_batch = 100, sac_capacity = 10'000;

Trial on_one_thread(Trial trial) {
  trial.run = [run = std::move(trial.run)](std::int64_t repeats) {
    const auto back = c10::make_scope_exit(
        [threads = torch::get_num_threads()] { torch::set_num_threads(threads); });
    torch::set_num_threads(1);
    run(repeats);
  };
  return trial;
}

/// The loop around the sides' own acting, keeping and learning. The sides draw other batches, so
/// they agree only on their counts of updates.
Trial sac_job(const std::function<float(std::array<float, 3>)>& act,
              const std::function<void(const Experience&)>& keep,
              const std::function<void()>& learn, std::function<double()> updates) {
  const auto round = [=, pendulum = Pendulum(), steps = 0]() mutable {
    const auto row = [](const auto& values) { return torch::tensor(c10::ArrayRef<float>(values)); };
    do {
      if (steps % Pendulum::episode_steps == 0) pendulum = Pendulum::at_random();
      const auto before = pendulum.observe();
      const float action = act(before), reward = pendulum.push(action);
      keep({row(before), row(action), row(reward), row(pendulum.observe())});
    } while (++steps <= sac_batch);
    learn();
  };
  return on_one_thread(repeating(round, std::move(updates)));
}

Trial sac_by_hand(const Setting& setting) {
  torch::manual_seed(0);
  const auto agent = std::make_shared<example::Agent>();
  const auto device = setting.device;
  agent->to(device);
  const auto adam = [](const Tensors& weights, double lr = 1e-3) {
    return std::make_shared<torch::optim::Adam>(weights, lr);
  };
  const auto critics = adam(agent->critics->parameters(), 3e-3),
             actor = adam(agent->actor->parameters()), temperature = adam({agent->log_temperature});
  const auto column = [](std::int64_t width) { return torch::zeros({sac_capacity, width}); };
  const Experience kept{column(3), column(1), column(1), column(3)};
  const auto pushed = std::make_shared<std::int64_t>(), updates = std::make_shared<std::int64_t>();
  const auto act = [=](std::array<float, 3> state) {
    const torch::NoGradGuard no_gradients;
    return agent->draw(torch::from_blob(state.data(), {1, 3}).to(device)).first.item<float>();
  };
  const auto keep = [=](const Experience& one) {
    const auto place = (*pushed)++ % sac_capacity;
    kept.state[place] = one.state;
    kept.action[place] = one.action;
    kept.reward[place] = one.reward;
    kept.next[place] = one.next;
  };
  const auto learn = [=] {
    const auto minimize = [](torch::optim::Optimizer& optimizer, const Tensor& loss) {
      optimizer.zero_grad();
      loss.backward({}, false, false, optimizer.param_groups()[0].params());
      optimizer.step();
    };
    const auto picked = torch::randint(std::min(*pushed, sac_capacity), {sac_batch});
    const auto rows = [&](const Tensor& all) { return all.index_select(0, picked).to(device); };
    const Experience batch{rows(kept.state), rows(kept.action), rows(kept.reward), rows(kept.next)};
    minimize(*critics, agent->critic_loss(batch));
    const auto [of_actor, of_temperature] = agent->actor_losses(batch);
    minimize(*actor, of_actor);
    minimize(*temperature, of_temperature);
    agent->follow();
    ++*updates;
  };
  return sac_job(act, keep, learn, [=] { return static_cast<double>(*updates); });
}

/// As examples/sac has it. Its recordings are timed with the rest.
Trial sac_compiled(const Setting& setting) {
  torch::manual_seed(0);
  const tl::Runtime rt({.device = setting.device});
  const auto agent = rt.model("agent", example::Agent());
  const auto critics = rt.optimizer<tl::Adam>("critics", agent->critics, {.lr = 3e-3}),
             actor = rt.optimizer<tl::Adam>("actor", agent->actor),
             temperature = rt.optimizer<tl::Adam>("temperature", agent->log_temperature);
  const auto trainer = std::make_shared<tl::Trainer<Experience>>(
      rt, tl::compiled([=](tl::Step& step, const Experience& batch) {
        const auto loss = agent->critic_loss(batch);
        step.minimize(critics, loss);
        step.update(critics);
        const auto [of_actor, of_temperature] = agent->actor_losses(batch);
        step.minimize(actor, of_actor);
        step.minimize(temperature, of_temperature);
        agent->follow();
        step.mean("loss", loss);
      }));
  const auto explore =
      std::make_shared<tl::Predictor>([=](const Tensor& x) { return agent->draw(x).first; },
                                      Tensors{torch::zeros({1, 3}, rt.device())});
  const tl::ReplayBuffer<Experience> replay({.capacity = sac_capacity});
  const auto act = [=](std::array<float, 3> state) {
    float action = 0;
    (*explore)(std::span(state), std::span(&action, 1));
    return action;
  };
  trainer->begin(/*epoch_steps=*/1000, {});
  return sac_job(
      act, [=](const Experience& one) { replay.push_one(one); },
      [=] { trainer->step(replay.sample(sac_batch)); },
      [=] { return static_cast<double>(actor.updates()); });
}

/// Each side goes from one row in plain memory to another.
struct PolicyRow {
  double result() const { return 1 + std::abs(std::accumulate(out.begin(), out.end(), 0.)); }

  std::array<float, 17> in{1, -1, 0.5, 2};
  std::array<float, 6> out{};
};

Trial predicting(const std::shared_ptr<PolicyRow>& row, const std::function<void()>& once) {
  return on_one_thread(repeating(once, [row] { return row->result(); }));
}

std::shared_ptr<Layers> policy_on(const Setting& setting) {
  auto net = workload("policy", setting).model.ptr<Layers>();
  net->to(setting.device);
  return net;
}

Trial predict_by_hand(const Setting& setting) {
  const auto row = std::make_shared<PolicyRow>();
  return predicting(row, [row, net = policy_on(setting),
                          in = torch::from_blob(row->in.data(), {1, 17}), device = setting.device] {
    const c10::InferenceMode inference;
    const auto out = net->forward(in.to(device)).cpu();
    std::copy_n(out.data_ptr<float>(), row->out.size(), row->out.begin());
  });
}

/// With `timed`, each call's own time is kept.
Trial predict_compiled(const Setting& setting, bool timed) {
  const auto row = std::make_shared<PolicyRow>();
  const auto policy =
      std::make_shared<tl::Predictor>(policy_on(setting), Tensors{torch::zeros({1, 17})});
  const auto once = [=] { (*policy)(std::span(row->in), std::span(row->out)); };
  once();
  return timed ? timing_each(once) : predicting(row, once);
}

/// What from_fortran.f90 does, in C++. Its result is the prediction for the second row.
Trial as_from_fortran(bool trains) {
  const tl::Runtime rt({.device = "cpu"});
  const auto net = rt.model("net", tl::Exported(archive("tiny.pt2")));
  const auto x = (torch::arange(64) % 7).view({32, 2}) / 4;
  const auto predictor = std::make_shared<tl::Predictor>(net, Tensors{x});
  const auto predict = [=, row = std::span(x.data_ptr<float>() + 2, 2)] {
    float predicted = 0;
    (*predictor)(row, std::span(&predicted, 1));
    return predicted;
  };
  const auto result = [predict, x] { return predict(); };
  if (!trains) return repeating(predict, result);
  const auto trainer = std::make_shared<tl::Trainer<tl::Batch>>(
      rt, tl::compiled(tl::supervised(net, rt.optimizer<tl::Adam>("opt", net), tl::mse)));
  trainer->begin(/*epoch_steps=*/1'000'000, {});
  return repeating([trainer, batch = tl::Batch{x, x.prod(1, true)}] { trainer->step(batch); },
                   result);
}

#ifdef TORCHLOOP_WITH_ONNXRUNTIME
/// By its C API, with tensors that are made once.
Trial predict_in_onnx_runtime(const Setting&) {
  static const Ort::Env environment;
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(1);
  const auto session =
      std::make_shared<Ort::Session>(environment, archive("policy.onnx").c_str(), options);
  const auto row = std::make_shared<PolicyRow>();
  const auto tensor_on = [](auto& values) {
    const std::array shape{std::int64_t{1}, std::ssize(values)};
    return std::make_shared<Ort::Value>(Ort::Value::CreateTensor<float>(
        Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault), values.data(),
        values.size(), shape.data(), shape.size()));
  };
  return predicting(row, [session, in = tensor_on(row->in), out = tensor_on(row->out)] {
    const char *input = "input", *output = "output";
    session->Run(Ort::RunOptions(nullptr), &input, in.get(), 1, &output, out.get(), 1);
  });
}
#endif

}  // namespace

std::vector<Case> control_cases() {
  // With the warm-up before each, eight bursts of `sac` are the job's 10,000 steps.
  std::vector<Case> cases{{"sac", "plain", 1000, sac_by_hand, Tuning::none, true},
                          {"sac", "compiled", 1000, sac_compiled, Tuning::none, true},
                          {"predict", "plain", 5000, predict_by_hand},
                          {"predict", "compiled", 5000,
                           [](const Setting& setting) { return predict_compiled(setting, false); }},
                          {"predict_latency", "compiled", 20'000,
                           [](const Setting& setting) { return predict_compiled(setting, true); }}};
  if (std::getenv("TORCHLOOP_ARCHIVES") == nullptr) return cases;
  cases.push_back(
      {"call_step", "cpp", 20'000, [](const Setting&) { return as_from_fortran(true); }});
  cases.push_back(
      {"call_predict", "cpp", 20'000, [](const Setting&) { return as_from_fortran(false); }});
#ifdef TORCHLOOP_WITH_ONNXRUNTIME
  cases.push_back({"predict", "onnxruntime", 5000, predict_in_onnx_runtime});
#endif
  return cases;
}

}  // namespace bench
