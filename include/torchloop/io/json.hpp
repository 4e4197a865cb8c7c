#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <torchloop/core/failure.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

inline std::string json_string(const std::string& text) {
  try {
    return nlohmann::json(text).dump();
  } catch (const nlohmann::json::exception&) {
    fail("the name \"", text, "\" is not UTF-8");
  }
}

/// Reads a JSON object value by value. A whole tree would take twenty times the memory of its text.
class JsonWalk final : nlohmann::json_sax<nlohmann::json> {
 public:
  using Json = nlohmann::json;
  /// The keys that lead to a value. An array's element has an empty one.
  using Path = std::vector<std::string>;
  /// Gets an object or an array as an empty one, before what it holds.
  using Visit = std::function<void(const Path&, const Json&)>;

  static void over(std::string_view text, const Visit& visit) {
    JsonWalk walk(visit);
    require(Json::sax_parse(text, static_cast<nlohmann::json_sax<Json>*>(&walk)),
            "its JSON is no object");
  }

 private:
  explicit JsonWalk(const Visit& visit) : visit_(visit) {}

  bool value(const Json& json) {
    if (!path_.empty()) visit_(path_, json);
    return !path_.empty() || json.is_object();
  }
  bool enter(const Json& container) {
    require(path_.size() < 32, "its JSON is nested too deeply");
    const bool fits = value(container);
    path_.emplace_back();
    return fits;
  }
  bool leave() {
    path_.pop_back();
    return true;
  }

  bool null() override { return value(nullptr); }
  bool boolean(bool flag) override { return value(flag); }
  bool number_integer(number_integer_t number) override { return value(number); }
  bool number_unsigned(number_unsigned_t number) override { return value(number); }
  bool number_float(number_float_t number, const string_t&) override { return value(number); }
  bool string(string_t& text) override { return value(std::move(text)); }
  bool binary(binary_t&) override { return false; }
  bool start_object(std::size_t) override { return enter(object_); }
  bool start_array(std::size_t) override { return enter(array_); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(string_t& text) override {
    path_.back() = std::move(text);
    return true;
  }
  bool parse_error(std::size_t byte, const std::string&, const Json::exception&) override {
    fail("its JSON is damaged at byte ", byte);
  }

  const Visit& visit_;
  Path path_;
  Json object_ = Json::object(), array_ = Json::array();
};

}}}  // namespace torchloop::v1::detail
