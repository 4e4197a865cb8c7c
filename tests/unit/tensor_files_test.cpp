#include "tests/support/testing.hpp"

namespace testing {

TEST_CASE("tensors come back from each format, and changing them changes no file") {
  const std::string name = GENERATE("a.safetensors", "a.npz", "a.pt", "x.npy");
  const Folder folder;
  const auto x = torch::arange(24.).view({2, 3, 4}).transpose(0, 2);
  tl::save_tensors({{"x", x}}, folder / name);
  const auto loaded = tl::load_tensors(folder / name).at("x");
  CHECK(loaded.equal(x));
  loaded.mul_(2);
  CHECK(tl::load_tensor(folder / name).equal(x));
  tl::save_tensors({{"x", loaded + 1}}, folder / name);  // over a file that is mapped
  CHECK(loaded.equal(2 * x));
  CHECK(tl::load_tensor(folder / name, "x").equal(2 * x + 1));
  CHECK_FAILS(tl::load_tensor(folder / name, "y"), "its tensors: x");
}

TEST_CASE("a NumPy file that is cut short or changed anywhere is refused, or gives a tensor") {
  const std::string name = GENERATE("a.npz", "a.npy");
  const Folder folder;
  const auto x = torch::arange(6.).view({2, 3});
  tl::save_tensors({{"x", x}}, folder / name);
  const auto bytes = read_file(folder / name);
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    write_file(folder / name, bytes.substr(0, at));
    if (at < bytes.size() - 2) CHECK_FAILS(tl::load_tensor(folder / name), name);
    auto changed = bytes;
    changed[at] = static_cast<char>(~changed[at]);
    write_file(folder / name, changed);
    failure_of([&] {
      const auto loaded = tl::load_tensor(folder / name);
      CHECK((name == "a.npz" ? loaded.equal(x) : loaded.sizes() == x.sizes()));
    });
  }
}

TEST_CASE("save_tensors refuses what a format cannot hold, and leaves no file") {
  const Folder folder;
  const auto x = torch::ones({2});
  CHECK_FAILS(tl::save_tensors({{"a", x}, {"b", x}}, folder / "a.npy"), "one tensor");
  CHECK_FAILS(tl::save_tensors({{"a", x.to(torch::kBFloat16)}}, folder / "a.npz"), "BFloat16");
  CHECK_FAILS(tl::save_tensors({{"a", Tensor()}}, folder / "a.npz"), "undefined");
  CHECK_FAILS(tl::save_tensors({{"a", x}}, folder / "a.csv"), "must end in");
  CHECK(folder.names().empty());
}

}  // namespace testing
