// Files in unusual surroundings, and how they grow.

#include <fcntl.h>
#include <sys/wait.h>

#include <locale>
#include <torchloop/io/checkpoint_file.hpp>

#include "tests/support/testing.hpp"

namespace testing {
namespace {

/// A number from a file of /proc/self, such as "wchar:" from "io".
double own_figure(const char* file, const std::string& name) {
  std::ifstream figures(std::filesystem::path("/proc/self") / file);
  std::string word;
  while (figures >> word && word != name) continue;
  if (!(figures >> word)) SKIP("this system has no " << name << " in /proc/self/" << file);
  return std::stod(word);
}

struct GroupingDigits : std::numpunct<char> {
  char do_thousands_sep() const override { return '.'; }
  char do_decimal_point() const override { return ','; }
  std::string do_grouping() const override { return "\3"; }
};

/// Two epochs with 1,001 metrics, which end or go on at `updates`.
tl::History fit_many_metrics(const std::filesystem::path& folder, std::int64_t updates) {
  const OneWeight one;
  tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    one.step()(step, batch);
    for (int i = 0; i < 1000; ++i) step.mean(std::to_string(i), 1000.5 + i);
  });
  trainer.add(tl::Checkpointing({.directory = folder, .resume = true}));
  trainer.add(tl::CsvLog(folder / "log.csv"));
  return trainer.fit(rows(filled(2000, 1), {.batch_size = 1000}), {.updates = updates});
}

}  // namespace

TEST_CASE("files do not depend on the global locale") {
  const Folder plain, grouped;
  fit_many_metrics(plain.path, 3);
  {
    const auto before = std::locale::global({std::locale(), new GroupingDigits});
    const auto restore = c10::make_scope_exit([&] { std::locale::global(before); });
    fit_many_metrics(grouped.path, 3);
  }
  REQUIRE(grouped.names() == plain.names());
  for (const auto& name : plain.names()) {
    CAPTURE(name);
    CHECK((read_file(grouped / name) == read_file(plain / name)));
  }
}

TEST_CASE("the keys that release 0.1 wrote under such a locale are read as numbers") {
  tl::State state;
  for (const auto* key : {"trainer/0/history/name/1.000", "rank/1,024/trainer/0/means/1,001/name",
                          "model/rank/1.000", "rank/0/tracked/means/1.000"})
    state.set(key, 1);
  const auto mended = tl::detail::without_digit_groups(state);
  for (const auto* key : {"trainer/0/history/name/1000", "rank/1024/trainer/0/means/1001/name",
                          "model/rank/1.000", "rank/0/tracked/means/1.000"})
    CHECK(mended.contains(key));
}

TEST_CASE("a CSV log writes each row about once, in one fit or in many") {
  const Folder folder;
  const OneWeight one;
  tl::Trainer trainer(one.rt, one.step());
  trainer.add(tl::CsvLog(folder / "log.csv"));
  const Batches data(2, filled(1, 1));
  const double before = own_figure("io", "wchar:");
  const auto updates_a_fit = GENERATE(1000, 5);
  for (int updates = updates_a_fit; updates <= 1000; updates += updates_a_fit) {
    trainer.fit(data, data, {.updates = updates, .validate_every_updates = 2});
  }
  const auto text = read_file(folder / "log.csv");
  CHECK(own_figure("io", "wchar:") - before < 3 * static_cast<double>(text.size()));
  std::string expected = "epoch,updates,valid/loss,train/loss\n";
  for (int epoch = 1; epoch <= 500; ++epoch) expected += c10::str(epoch, ',', 2 * epoch, ",1,1\n");
  CHECK(text == expected);
}

TEST_CASE("a checkpoint grows by 32 bytes for each value in the history, as the manual says") {
  const auto size_after = [](std::int64_t epochs) {
    const Folder folder;
    const OneWeight one;
    tl::Trainer trainer(one.rt, one.step());
    trainer.add(tl::Checkpointing({.directory = folder.path, .every_updates = epochs}));
    trainer.fit(Batches{filled(1, 1)}, {.epochs = epochs});
    return static_cast<double>(std::filesystem::file_size(folder / *folder.names().rbegin()));
  };
  CHECK(size_after(3000) - size_after(1000) == Approx(2000 * 32).margin(200));
}

TEST_CASE("a write removes the partial files of dead writers, and no others") {
  const Folder folder;
  const auto ended_process = [] {
    const pid_t child = fork();
    if (child == 0) _exit(0);
    REQUIRE(waitpid(child, nullptr, 0) == child);
    return child;
  };
  const auto partial = [&](const char* name, pid_t writer) {
    const auto file = c10::str(name, '.', writer, ".partial");
    write_file(folder / file, "half");
    return file;
  };
  std::set<std::string> expected{partial("a.pt", getppid()), partial("other.pt", ended_process()),
                                 "a.pt", "b.safetensors", "c.csv"};
  const auto on_another_machine =
      tl::detail::File::to_lock(folder / *expected.insert(partial("a.pt", ended_process())).first);
  REQUIRE(on_another_machine.try_lock() == tl::detail::Lock::taken);
  for (const auto* name : {"a.pt", "a.pt", "b.safetensors", "c.csv"})
    partial(name, ended_process());
  Usual usual;
  tl::save_weights(usual.net, folder / "a.pt");
  usual.rt.save(folder / "b.safetensors");
  usual.trainer.add(tl::CsvLog(folder / "c.csv"));
  usual.trainer.fit(Batches{small_data(2)});
  CHECK(folder.names() == expected);
}

TEST_CASE("with standard output closed, nothing that is printed lands in a file") {
  const Folder folder;
  Usual usual;
  usual.trainer.add(tl::Checkpointing({.directory = folder.path}));
  usual.trainer.add(tl::Progress());
  {
    std::cout.flush();
    const int output = dup(STDOUT_FILENO);
    const auto reopen = c10::make_scope_exit([&] {
      dup2(output, STDOUT_FILENO);
      close(output);
      std::cout.clear();
      std::clearerr(stdout);
    });
    close(STDOUT_FILENO);
    usual.trainer.fit(Batches{small_data(2)});
  }
  CHECK(folder.names().contains(".lock"));
  CHECK(read_file(folder / ".lock").size() <= 1);  // a byte that says that the program lives
}

TEST_CASE("buffers that are expanded, sparse or made in inference mode load") {
  const Folder folder;
  const auto model = [](double value, bool expanded) {
    const auto made = std::make_shared<nn::Module>();
    const auto row = torch::arange(3.) * value;
    made->register_buffer("positions", row.expand({2, 3}));
    made->register_buffer("varied",
                          expanded ? row.clone().expand({2, 3}) : torch::arange(6.).view({2, 3}));
    made->register_buffer("edges", (torch::eye(3) * value).to_sparse());
    const c10::InferenceMode inference;
    made->register_buffer("table", row + 1);
    return made;
  };
  const tl::Runtime first({.device = "cpu"}), second({.device = "cpu"});
  const auto saved = first.model("net", model(2, false)),
             loaded = second.model("net", model(5, true));
  first.save(folder / "all.safetensors");
  second.load(folder / "all.safetensors");
  for (const auto& item : saved->named_buffers()) {
    CAPTURE(item.key());
    CHECK(loaded->named_buffers()[item.key()].to_dense().equal(item.value().to_dense()));
  }
  CHECK(loaded->named_buffers()["positions"].stride(0) == 0);
  CHECK(loaded->named_buffers()["edges"].is_sparse());
}

TEST_CASE("a folder in place of weights is called what it is") {
  const Folder folder;
  const Usual usual;
  CHECK_FAILS(tl::load_weights(usual.net, folder.path), "it is a directory");
}

TEST_CASE("a Git LFS pointer or a web page in place of weights is called what it is") {
  const Folder folder;
  const auto [text, kind] = GENERATE(table<std::string, std::string>(
      {{"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
        "Git LFS pointer"},
       {"\n<!DOCTYPE html>\n<html></html>", "web page"}}));
  const Usual usual;
  for (const auto* name : {"model.safetensors", "pytorch_model.bin", "other.index.json"}) {
    write_file(folder / name, text);
    CHECK_FAILS(tl::load_weights(usual.net, folder / name), kind);
  }
  write_file(folder / "index.json", R"({"weight_map":{"0.weight":"pytorch_model.bin"}})");
  CHECK_FAILS(tl::load_weights(usual.net, folder / "index.json"), kind);
  CHECK_FAILS(usual.rt.load(folder / "model.safetensors"), kind);
}

}  // namespace testing
