#include <sys/resource.h>

#include <csignal>
#include <torchloop/io/crc.hpp>
#include <torchloop/io/files.hpp>

#include "tests/support/testing.hpp"

namespace testing {
namespace {

std::shared_ptr<nn::Module> holding(const std::map<std::string, Tensor>& tensors) {
  auto module = std::make_shared<nn::Module>();
  for (const auto& [name, tensor] : tensors) {
    module->register_parameter(name, tensor, tensor.is_floating_point());
  }
  return module;
}

std::string each_format() { return GENERATE("net.safetensors", "net.pt"); }

std::string safetensors(const std::string& header, std::size_t data_bytes) {
  return tl::detail::little_endian<std::uint64_t>(header.size()) + header +
         std::string(data_bytes, '\0');
}

}  // namespace

TEST_CASE("weights come back from a file, converted to the model's type", "[device]") {
  const Folder folder;
  const auto file = folder / each_format();
  const auto device = each_device();
  const auto saved = tl::Runtime({.device = device}).model("net", small_net(torch::kDouble));
  tl::save_weights(saved, file);
  const auto loaded = tl::Runtime({.device = device}).model("net", small_net(torch::kFloat, 2));
  tl::load_weights(loaded, file);
  CHECK(distance(*loaded, *small_net()) == 0);
  CHECK(folder.names().size() == 1);
}

TEST_CASE("one failure lists all that does not fit, and the model is untouched") {
  const Folder folder;
  const auto file = folder / each_format();
  tl::save_weights(holding({{"a", torch::ones({4})},
                            {"b", torch::ones({1})},
                            {"extra", torch::ones({})},
                            {"n", torch::tensor(1)}}),
                   file);
  const auto model = holding({{"a", torch::zeros({4})},
                              {"b", torch::zeros({4})},
                              {"lost", torch::zeros({})},
                              {"n", torch::zeros({})}});
  for (const auto* part : {"missing: lost", "unexpected: extra",
                           "b has shape [1] where the model has [4]", "n is Long"}) {
    CHECK_FAILS(tl::load_weights(model, file), part);
  }
  CHECK(model->parameters()[0].sum().item<int>() == 0);
  tl::load_weights(model, file, {.skip = {"b", "n"}, .rename = [](const std::string& key) {
                                   return key == "extra" ? "lost" : key;
                                 }});
  CHECK(distance(weights(*model),
                 {torch::ones({4}), torch::zeros({4}), torch::ones({}), torch::zeros({})}) == 0);
  CHECK_FAILS(tl::load_weights(model, file, {.rename = [](const std::string&) { return "a"; }}),
              "two keys");
}

TEST_CASE("a prefix is suggested where it is the cause") {
  const Folder folder;
  nn::Module wrapped;
  wrapped.register_module("_orig_mod", small_net());
  tl::save_weights(wrapped, folder / "wrapped.pt");
  CHECK_FAILS(tl::load_weights(small_net(), folder / "wrapped.pt"), "start with \"_orig_mod.\"");
  CHECK_FAILS(tl::copy_weights(small_net(), wrapped), "model's keys start with \"_orig_mod.\"");
}

TEST_CASE("a shared weight is stored once, stays shared, and is updated once") {
  const Folder folder;
  const auto file = folder / each_format();
  const auto tied = [](double value) {
    const auto weight = torch::full({1000}, value);
    return holding({{"a", weight}, {"b", weight}});
  };
  tl::save_weights(tied(5), file);
  CHECK(std::filesystem::file_size(file) < 8000);
  const tl::Runtime rt({.device = "cpu"});
  const auto net = rt.model("net", tied(0));
  tl::load_weights(net, file);
  const auto opt = rt.optimizer<tl::SGD>("opt", net, {.lr = 1});
  opt.backward(net->parameters()[0].sum());
  opt.step();
  CHECK(distance(*net, *tied(4)) == 0);

  tl::save_weights(holding({{"a", torch::zeros({1000})}, {"b", torch::ones({1000})}}), file);
  CHECK_FAILS(tl::load_weights(net, file), "ties it");
}

TEST_CASE("a file cut at any length is a failure, with the model untouched") {
  const Folder folder;
  const auto file = folder / each_format();
  tl::save_weights(small_net(torch::kFloat, 2), file);
  const auto bytes = read_file(file);
  const auto net = small_net();
  for (std::size_t length = 0; length < bytes.size(); length += 3) {
    write_file(file, bytes.substr(0, length));
    CHECK_FAILS(tl::load_weights(net, file), file.string());
  }
  CHECK(distance(*net, *small_net()) == 0);
  CHECK_FAILS(tl::load_weights(net, folder / "absent.pt"), "No such file");
  CHECK_FAILS(tl::load_weights(net, folder.path), "directory");
}

TEST_CASE("a .pt file with any byte changed loads, or fails with the model untouched") {
  const Folder folder;
  tl::save_weights(small_net(torch::kFloat, 2), folder / "net.pt");
  const auto bytes = read_file(folder / "net.pt");
  int failures = 0;
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    auto changed = bytes;
    changed[i] = static_cast<char>(changed[i] ^ (1 << i % 8));
    write_file(folder / "net.pt", changed);
    const auto net = small_net();
    if (failure_of([&] { tl::load_weights(net, folder / "net.pt"); }) == "(no failure)") continue;
    ++failures;
    REQUIRE(distance(*net, *small_net()) == 0);
  }
  CHECK(failures > 500);
}

TEST_CASE("a header that contradicts itself or its file is refused") {
  const Folder folder;
  const auto refused = [&](const std::string& bytes, const char* cause) {
    write_file(folder / "bad.safetensors", bytes);
    CHECK_FAILS(tl::load_weights(small_net(), folder / "bad.safetensors"), cause);
  };
  const auto entry = [](const std::string& name, const std::string& shape,
                        const std::string& offsets) {
    return '"' + name + R"(":{"dtype":"F32","shape":)" + shape + R"(,"data_offsets":)" + offsets +
           '}';
  };
  refused(std::string(8, '\xff'), "past the limit");
  refused(safetensors("{", 0), "damaged");
  refused(safetensors(R"({"__metadata__":)" + std::string(1'000'000, '['), 0), "nested too deeply");
  refused(safetensors(R"({"a":1})", 0), "no dtype");
  refused(safetensors(R"({"a":{"dtype":"F3","shape":[],"data_offsets":[0,0]}})", 0),
          "unknown dtype F3");
  refused(safetensors('{' + entry("a", "[-1]", "[0,4]") + '}', 4), "bad number");
  refused(safetensors('{' + entry("a", "[2]", "[0,4]") + '}', 4), "do not agree");
  refused(safetensors('{' + entry("a", "[4611686018427387904,4]", "[0,0]") + '}', 0),
          "do not agree");
  refused(safetensors('{' + entry("a", "[250000000000]", "[0,1000000000000]") + '}', 4),
          "but it holds 4");
  refused(safetensors('{' + entry("a", "[1]", "[0,4]") + ',' + entry("b", "[1]", "[2,6]") + '}', 6),
          "overlap");

  write_file(folder / "model.safetensors.index.json",
             R"({"weight_map":{"a":"../elsewhere.safetensors"}})");
  CHECK_FAILS(tl::load_weights(small_net(), folder / "model.safetensors.index.json"),
              "index's folder");
  CHECK_FAILS(tl::save_weights(small_net(), folder / "net.npz"), "must end in");
}

TEST_CASE("when the disk fills, the error reaches the caller and the earlier file is whole") {
  const Folder folder;
  const auto file = folder / GENERATE("net.safetensors", "net.pt", "checkpoint");
  const Usual usual;
  const auto save = [&] {
    file.has_extension() ? tl::save_weights(usual.net, file) : usual.rt.save(file);
  };
  save();
  const auto earlier = read_file(file);

  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit small{400, limit.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const auto message = failure_of(save);
  setrlimit(RLIMIT_FSIZE, &limit);
  static_cast<void>(std::signal(SIGXFSZ, handler));

  CHECK_THAT(message, ContainsSubstring("File too large"));
  CHECK(read_file(file) == earlier);
  CHECK(folder.names().size() == 1);
  CHECK_FAILS(usual.rt.save(file / "below-a-file"), "cannot create the folder");
}

TEST_CASE("CRC-32C has its published check values, in one piece or two") {
  CHECK(tl::detail::crc32c("123456789") == 0xe3069283);
  CHECK(tl::detail::crc32c(std::string(32, '\xff')) == 0x62a8ab43);
  CHECK(tl::detail::crc32c(std::string(21, '\0'), tl::detail::crc32c(std::string(11, '\0'))) ==
        0x8a9136aa);
}

}  // namespace testing
