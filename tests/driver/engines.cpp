#include <torchloop/distributed.hpp>
#include <torchloop/distributed/store.hpp>

#include "tests/driver/driver.hpp"

namespace driver {
namespace {

/// Talks through c10d's store, so that torchrun can be tested where there is no GPU.
class StoreCommunicator final : public tl::detail::Communicator {
 public:
  StoreCommunicator(const tl::detail::Place& place, const tl::JoinOptions& options)
      : place_(place), store_(tl::detail::open_store(place, options)) {}

  Wait all_reduce(const Tensor& tensor) override {
    return share(tensor, [tensor](const Tensor& all) { tensor.copy_(all.sum(0)); });
  }
  Wait reduce(const Tensor& tensor, std::int64_t) override { return all_reduce(tensor); }
  Wait broadcast(const Tensor& tensor, std::int64_t root) override {
    return share(tensor, [=](const Tensor& all) { tensor.copy_(all[root]); });
  }
  Wait all_gather(const Tensor& all, const Tensor& own) override {
    return share(own, [all](const Tensor& parts) { all.copy_(parts); });
  }
  Wait reduce_scatter(const Tensor& own, const Tensor& all) override {
    return share(all, [own, this](const Tensor& parts) { own.copy_(parts.sum(0)[place_.rank]); });
  }

 private:
  /// Hands `use` all processes' tensors, stacked.
  Wait share(const Tensor& tensor, const std::function<void(const Tensor&)>& use) {
    const auto key = std::to_string(started_++) + '/';
    const auto bytes = tl::detail::bytes_of(tensor);
    store_->set(key + std::to_string(place_.rank),
                std::vector<std::uint8_t>(bytes.begin(), bytes.end()));
    return [this, key, tensor, use] {
      std::vector<Tensor> parts;
      for (std::int64_t rank = 0; rank < place_.size; ++rank) {
        auto part = store_->get(key + std::to_string(rank));
        parts.push_back(torch::from_blob(part.data(), tensor.sizes(), tensor.options()).clone());
      }
      use(torch::stack(parts));
    };
  }

  tl::detail::Place place_;
  c10::intrusive_ptr<c10d::Store> store_;
  std::int64_t started_ = 0;
};

}  // namespace

tl::Group join(const Arguments& arguments) {
  const tl::JoinOptions options{std::chrono::seconds(arguments.number("timeout", 120))};
  if (arguments.text("engine") == "alone") return tl::alone();
  if (arguments.text("engine") != "store") return tl::join(options);
  const auto place = tl::detail::launched_place();
  return tl::detail::Access::make<tl::Group>(tl::detail::GroupState{
      place, [=](torch::Device) { return std::make_shared<StoreCommunicator>(place, options); }});
}

}  // namespace driver
