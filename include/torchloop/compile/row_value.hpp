#pragma once

#include <torchloop/compile/row_builder.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// A matrix in a formula. Arithmetic on it adds operations to a `RowBuilder`.
struct RowValue {
  // NOLINTNEXTLINE(*-explicit-*): so that a formula can have numbers
  RowValue(double number) : region(Region::of(number)) {}
  RowValue(RowBuilder& builder, const Region& given) : rows(&builder), region(given) {}

  bool is(double number) const { return region.is_constant() && region.at.value == number; }

  /// One of the inputs must have a builder.
  static RowValue of(Primitive primitive, const RowValue& a, const RowValue& b = 0,
                     const RowValue& c = 0) {
    auto& rows = *(a.rows != nullptr ? a.rows : b.rows != nullptr ? b.rows : c.rows);
    return {rows, rows.map(primitive, {a.region, b.region, c.region})};
  }

  friend RowValue operator+(const RowValue& a, const RowValue& b) {
    return of(Primitive::add, a, b);
  }
  friend RowValue operator-(const RowValue& a, const RowValue& b) {
    return of(Primitive::subtract, a, b);
  }
  friend RowValue operator*(const RowValue& a, const RowValue& b) {
    return b.is(1) && a.rows != nullptr ? a : of(Primitive::multiply, a, b);
  }
  friend RowValue operator/(const RowValue& a, const RowValue& b) {
    return of(Primitive::divide, a, b);
  }
  friend RowValue operator-(const RowValue& a) { return a * -1; }
  friend RowValue operator<(const RowValue& a, const RowValue& b) {
    return of(Primitive::less, a, b);
  }
  friend RowValue operator>(const RowValue& a, const RowValue& b) { return b < a; }
  friend RowValue operator<=(const RowValue& a, const RowValue& b) {
    return of(Primitive::at_most, a, b);
  }
  friend RowValue operator>=(const RowValue& a, const RowValue& b) { return b <= a; }

  friend RowValue equal(const RowValue& a, const RowValue& b) { return of(Primitive::equal, a, b); }
  friend RowValue unequal(const RowValue& a, const RowValue& b) {
    return of(Primitive::unequal, a, b);
  }
  friend RowValue where(const RowValue& a, const RowValue& b, const RowValue& c) {
    return of(Primitive::choose, a, b, c);
  }
  friend RowValue multiply_add(const RowValue& a, const RowValue& b, const RowValue& c) {
    return b.is(1) ? a + c : of(Primitive::multiply_add, a, b, c);
  }
  friend RowValue maximum(const RowValue& a, const RowValue& b) {
    return of(Primitive::maximum, a, b);
  }
  friend RowValue minimum(const RowValue& a, const RowValue& b) {
    return of(Primitive::minimum, a, b);
  }

  RowValue abs() const { return of(Primitive::absolute, *this); }
  RowValue sqrt() const { return of(Primitive::root, *this); }
  RowValue exp() const { return of(Primitive::exp, *this); }
  RowValue log() const { return of(Primitive::log, *this); }
  RowValue log1p() const { return of(Primitive::log1p, *this); }
  RowValue tanh() const { return of(Primitive::tanh, *this); }
  RowValue sigmoid() const { return of(Primitive::sigmoid, *this); }
  RowValue square() const { return *this * *this; }

  /// Of each row.
  RowValue sum(double scale = 1) const {
    return {*rows, rows->reduce(Primitive::add, region, scale)};
  }
  RowValue largest() const { return {*rows, rows->reduce(Primitive::maximum, region)}; }

  RowBuilder* rows = nullptr;
  Region region;
};

}}}  // namespace torchloop::v1::detail
