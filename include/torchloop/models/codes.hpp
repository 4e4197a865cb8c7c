#pragma once

#include <torch/types.h>

#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <torchloop/core/failure.hpp>

// The plain values of an exported program's JSON, as torch/_export/serde/schema.py defines them.

namespace torchloop { inline namespace v1 { namespace detail {

using Json = nlohmann::json;

inline constexpr std::int64_t export_schema_major = 8;

/// A member of a union, which the schema writes as an object with one key.
struct Tagged {
  explicit Tagged(const Json& json) : tag(only_key(json)), value(json.front()) {}

  const std::string& tag;
  const Json& value;

 private:
  static const std::string& only_key(const Json& json) {
    require(json.is_object() && json.size() == 1, "it is damaged: a choice has not one member");
    return json.begin().key();
  }
};

inline const std::string& string_in(const Json& json) { return json.get_ref<const std::string&>(); }
inline const Json::array_t& array_in(const Json& json) {
  return json.get_ref<const Json::array_t&>();
}

inline std::int64_t integer_in(const Json& json) {
  require(json.is_number_integer(), "it is damaged: ", json.type_name(), " in an integer's place");
  return json.get<std::int64_t>();
}

/// JSON has no infinities and no NaN, so the schema writes them as strings.
inline double float_in(const Json& json) {
  if (json == "NaN") return std::numeric_limits<double>::quiet_NaN();
  if (json == "Infinity") return std::numeric_limits<double>::infinity();
  return json == "-Infinity" ? -std::numeric_limits<double>::infinity() : json.get<double>();
}

template <class T>
T decoded(const std::map<std::int64_t, T>& codes, const Json& code, const char* kind) {
  const auto found = codes.find(integer_in(code));
  if (found == codes.end()) fail("it has the unknown ", kind, ' ', integer_in(code));
  return found->second;
}

template <class T>
std::int64_t encoded(const std::map<std::int64_t, T>& codes, T value) {
  const auto found =
      std::ranges::find_if(codes, [&](const auto& entry) { return entry.second == value; });
  if (found == codes.end()) fail("an archive has no code for ", value);
  return found->first;
}

inline const std::map<std::int64_t, torch::Dtype>& dtype_codes() {
  static const std::map<std::int64_t, torch::Dtype> codes{{1, at::kByte},
                                                          {2, at::kChar},
                                                          {3, at::kShort},
                                                          {4, at::kInt},
                                                          {5, at::kLong},
                                                          {6, at::kHalf},
                                                          {7, at::kFloat},
                                                          {8, at::kDouble},
                                                          {9, at::kComplexHalf},
                                                          {10, at::kComplexFloat},
                                                          {11, at::kComplexDouble},
                                                          {12, at::kBool},
                                                          {13, at::kBFloat16},
                                                          {28, at::kUInt16},
                                                          {29, at::kFloat8_e4m3fn},
                                                          {30, at::kFloat8_e5m2},
                                                          {31, at::kFloat8_e4m3fnuz},
                                                          {32, at::kFloat8_e5m2fnuz},
                                                          {33, at::kFloat8_e8m0fnu},
                                                          {34, at::kUInt32},
                                                          {35, at::kUInt64}};
  return codes;
}

inline torch::Dtype dtype_in(const Json& code) { return decoded(dtype_codes(), code, "dtype"); }

inline const std::map<std::int64_t, torch::Layout>& layout_codes() {
  static const std::map<std::int64_t, torch::Layout> codes{
      {1, at::kSparse},    {2, at::kSparseCsr}, {3, at::kSparseCsc}, {4, at::kSparseBsr},
      {5, at::kSparseBsc}, {6, at::kMkldnn},    {7, at::kStrided}};
  return codes;
}

inline torch::Layout layout_in(const Json& code) { return decoded(layout_codes(), code, "layout"); }

inline const std::map<std::int64_t, at::MemoryFormat>& memory_format_codes() {
  static const std::map<std::int64_t, at::MemoryFormat> codes{{1, at::MemoryFormat::Contiguous},
                                                              {2, at::MemoryFormat::ChannelsLast},
                                                              {3, at::MemoryFormat::ChannelsLast3d},
                                                              {4, at::MemoryFormat::Preserve}};
  return codes;
}

inline at::MemoryFormat memory_format_in(const Json& code) {
  return decoded(memory_format_codes(), code, "memory format");
}

}}}  // namespace torchloop::v1::detail
