// The program that the Python tests start, kill and launch: driver COMMAND [NAME=VALUE...]

#include <iostream>

#include "tests/driver/driver.hpp"

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> words(argv + 1, argv + argc);
    driver::Arguments arguments;
    for (const auto& word : words) {
      arguments.values[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
    }
    torch::set_num_threads(1);
    if (arguments.text("device").starts_with("sim")) simulated::install();
    auto commands = driver::file_commands();
    commands.merge(driver::run_commands());
    commands.merge(driver::group_commands());
    commands.merge(driver::program_commands());
    commands.merge(driver::share_commands());
    commands.merge(driver::science_commands());
    commands.merge(driver::exported_commands());
    commands.merge(driver::large_commands());
    commands.at(words.at(0))(arguments);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << std::string("error: ") + error.what() + '\n';
    return 1;
  }
}
