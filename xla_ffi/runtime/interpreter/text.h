// The text of a function: its lines, their words, and how long each value lives.
#pragma once

#include <algorithm>
#include <charconv>
#include <string_view>
#include <vector>

#include "xla_ffi/runtime/interpreter/steps.h"

namespace keel::interpreter {

struct Unsupported {};

inline void require(bool holds) {
  if (!holds) throw Unsupported();
}

template <typename T = int32_t>
T number(std::string_view digits, int base = 10) {
  T value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
  require(error == std::errc() && end == digits.data() + digits.size());
  return value;
}

// The words of a line. Only an opening angle bracket is worth seeing among its punctuation.
class Words {
 public:
  explicit Words(std::string_view line = {}) : at_(line.data()), end_(at_ + line.size()) {}

  char peek() {
    while (at_ < end_ && is_gap(*at_)) ++at_;
    return at_ < end_ ? *at_ : 0;
  }
  bool take(char mark) { return peek() == mark && ++at_; }
  std::string_view next() {
    peek();
    const char* start = at_;
    while (at_ < end_ && !is_gap(*at_)) ++at_;
    return {start, at_};
  }
  bool take(std::string_view word) {
    Words rest = *this;
    return rest.next() == word && (at_ = rest.at_);
  }

  Type type() {
    static constexpr std::pair<std::string_view, Element> kNames[] = {
        {"ptr", Element::kI64},    {"i64", Element::kI64}, {"float", Element::kF32},
        {"double", Element::kF64}, {"i32", Element::kI32}, {"i1", Element::kMask},
        {"i8", Element::kI8},      {"i16", Element::kI16}, {"void", Element::kVoid}};
    const int32_t lanes = take('<') ? number(next()) : 0;
    require(lanes >= 0 && lanes <= kMostLanes && (!lanes || take("x")));
    const auto* found = std::ranges::find(kNames, next(), [](const auto& entry) { return entry.first; });
    require(found != std::end(kNames));
    return {found->second, std::max(lanes, 1)};
  }

  // A float is written as the bits of a double.
  int64_t literal(Type type) {
    const std::string_view word = next();
    if (word == "true" || word == "poison") return -1;
    if (word == "false" || word == "null" || word == "zeroinitializer") return 0;
    if (!type.is_float()) return word.starts_with('-') ? number<int64_t>(word) : number<uint64_t>(word);
    require(word.starts_with("0x"));
    const auto bits = number<uint64_t>(word.substr(2), 16);
    if (type.element == Element::kF64) return bits;
    // By integers, since this thread may flush subnormal numbers, and a conversion would make a NaN quiet.
    const int64_t exponent = bits >> 52 & 0x7FF, fraction = bits >> 29 & 0x7FFFFF, sign = bits >> 63 << 31;
    if (exponent > 896) return sign | std::min<int64_t>(exponent - 896, 255) << 23 | fraction;
    return sign | (fraction | 1 << 23) >> std::min<int64_t>(897 - exponent, 24);
  }

  // A mask's bits are an integer of any width. Nothing else makes one, and all that is done with it is to extend it.
  Type type_or_bits() {
    for (const std::string_view name : {"i2", "i3", "i4", "i5", "i6", "i7"}) {
      if (take(name)) return {Element::kI8};
    }
    return type();
  }

 private:
  static constexpr int32_t kMostLanes = 256;

  static bool is_gap(char c) {
    return c == ' ' || c == ',' || c == '(' || c == ')' || c == '[' || c == ']' || c == '>';
  }

  const char *at_, *end_;
};

struct Value {
  int32_t line = 0, block = 0, last_use = 0, at = -1, bytes = 0;
  // It is used outside its block, or by a phi.
  bool is_lasting = false;
  // The last line that needs it, or the end of the text if a jump back does.
  int32_t last_need = 0;
  // The operands of the comparison that it is, if LLVM makes a minimum or a maximum of a select between them.
  int32_t compared[2] = {};
};

class Text {
 protected:
  explicit Text(std::string_view text) {
    for (size_t at = 0, end; (end = text.find('\n', at)) != text.npos; at = end + 1) {
      if (end > at) lines_.push_back(text.substr(at, end - at));
    }
    require(!lines_.empty());
    find_uses();
  }

  Value& value(int32_t id) {
    require(id > 0 && id < 1 << 24);
    if (id >= std::ssize(values_)) values_.resize(2 * id);
    return values_[id];
  }

  // The number of the value that a line defines, or 0. No such line has an effect.
  static int32_t defined_by(std::string_view line) {
    return line[0] == '%' ? number(line.substr(2, line.find(' ') - 2)) : 0;
  }

  bool is_dead(int32_t id) { return id && !value(id).last_use && !value(id).is_lasting; }

  // Whether a line makes each lane of its result from the same lane of its operands, as loops' carries mostly are made.
  bool is_update(int32_t line) const {
    Words words(lines_[line].substr(lines_[line].find('=') + 1));
    const std::string_view name = words.next();
    if (name == "call") return lines_[line].find("@llvm.fma.") != name.npos;
    if (name == "getelementptr") return lines_[line].find('<') == name.npos;
    return name == "add" || name == "fadd" || name == "select";
  }

  // Whether the line is in the block of that name.
  bool is_in(int32_t line, std::string_view label) const {
    while (line > 0 && !lines_[line].ends_with(':')) --line;
    return lines_[line].substr(0, lines_[line].size() - 1) == label;
  }

  std::vector<std::string_view> lines_;

 private:
  static void each_value(std::string_view line, auto visit) {
    for (size_t at = 1; (at = line.find("%v", at)) != line.npos;) {
      int32_t id = 0;
      at = std::from_chars(line.data() + at + 2, line.data() + line.size(), id).ptr - line.data();
      visit(id);
    }
  }

  static bool is_phi(std::string_view line) {
    return line[0] == '%' && line.substr(line.find(' ')).starts_with(" = phi ");
  }

  void find_uses() {
    const auto keep = [&](int32_t id) { value(id).is_lasting = true; };
    std::vector<int32_t> blocks(lines_.size());
    each_value(lines_[0], keep);
    for (int32_t line = 1; line < std::ssize(lines_); ++line) {
      blocks[line] = blocks[line - 1] + lines_[line].ends_with(':');
      const int32_t id = defined_by(lines_[line]);
      if (id) value(id).line = line, value(id).block = blocks[line];
      if (is_phi(lines_[line])) keep(id), each_value(lines_[line], keep);
    }
    for (int32_t line = std::ssize(lines_) - 1; line > 0; --line) {
      each_value(lines_[line], [&](int32_t id) {
        const bool goes_back = is_phi(lines_[line]) && blocks[line] <= value(id).block;
        value(id).last_need = goes_back ? lines_.size() : std::max(value(id).last_need, line);
      });
      if (is_phi(lines_[line]) || is_dead(defined_by(lines_[line]))) continue;
      each_value(lines_[line], [&](int32_t id) {
        Value& used = value(id);
        require(used.line < line && (used.line || used.is_lasting));
        used.last_use = std::max(used.last_use, line);
        used.is_lasting |= used.block != blocks[line];
      });
    }
  }

  std::vector<Value> values_;
};

}  // namespace keel::interpreter
