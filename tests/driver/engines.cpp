#include <torchloop/backends/store.hpp>
#include <torchloop/distributed.hpp>

#include "tests/driver/driver.hpp"

namespace driver {
namespace {

/// Sums through c10d's store, so that torchrun can be tested where there is no GPU.
class StoreEngine final : public tl::detail::Engine {
 public:
  StoreEngine(const tl::detail::Place& place, const tl::JoinOptions& options)
      : place_(place), store_(tl::detail::open_store(place, options)) {}

  Wait start_sum(const Tensor& tensor) override {
    const auto key = std::to_string(sums_++) + '/';
    const auto bytes = tl::detail::bytes_of(tensor);
    store_->set(key + std::to_string(place_.rank),
                std::vector<std::uint8_t>(bytes.begin(), bytes.end()));
    return [this, key, tensor] {
      tensor.zero_();
      for (std::int64_t rank = 0; rank < place_.size; ++rank) {
        auto part = store_->get(key + std::to_string(rank));
        tensor.add_(torch::from_blob(part.data(), tensor.sizes(), tensor.options()));
      }
    };
  }

 private:
  tl::detail::Place place_;
  c10::intrusive_ptr<c10d::Store> store_;
  std::int64_t sums_ = 0;
};

}  // namespace

tl::Group join(const Arguments& arguments) {
  const tl::JoinOptions options{std::chrono::seconds(arguments.number("timeout", 120))};
  if (arguments.text("engine") == "alone") return tl::alone();
  if (arguments.text("engine") != "store") return tl::join(options);
  const auto place = tl::detail::launched_place();
  return tl::detail::Access::make<tl::Group>(tl::detail::GroupState{
      place, [=](torch::Device) { return std::make_shared<StoreEngine>(place, options); }});
}

}  // namespace driver
