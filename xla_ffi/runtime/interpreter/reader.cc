// Hands the instructions of LLVM text to the writer. Each value gets a slot in the frame, which it gives up after its
// last use if it never leaves its block.
#include <algorithm>
#include <cstring>
#include <map>
#include <unordered_map>
#include <utility>

#include "xla_ffi/runtime/allocator.h"
#include "xla_ffi/runtime/interpreter/steps.h"
#include "xla_ffi/runtime/interpreter/text.h"
#include "xla_ffi/runtime/interpreter/writer.h"

namespace keel::interpreter {
namespace {

// The frame is on the stack of whichever thread runs the kernel.
constexpr int32_t kMostFrameBytes = 48 << 10;

int32_t round_up(int32_t size, int32_t unit) { return (size + unit - 1) / unit * unit; }

struct Operand : Typed {
  // The value's number, or else the offset, which is negative.
  int32_t identity = 0;
};

struct Move {
  int32_t to, from, bytes;
};

struct Jump {
  int32_t end, from, to;
};

}  // namespace

class Reader : Text {
 public:
  Reader(std::string_view text, Function& function) : Text(text), function_(function) {
    read_signature();
    for (line_ = 1; line_ < std::ssize(lines_); ++line_) {
      read_line(lines_[line_]);
      for (const auto& [at, bytes] : dying_) free_slots_[bytes].push_back(at), writer_.forget(at, bytes);
      dying_.clear();
    }
    connect_blocks();
    function.constants_.resize(round_up(constant_bytes_, kAlignment));
    for (const auto& [bytes, at] : constants_) std::memcpy(&function.constants_.end()[at], bytes.data(), bytes.size());
    require(constant_bytes_ + function.value_bytes_ <= kMostFrameBytes && function.place(writer_.finish()));
  }

 private:
  int32_t reserve(int32_t bytes, int32_t alignment) {
    require(bytes >= 0 && bytes <= kMostFrameBytes && function_.value_bytes_ <= kMostFrameBytes);
    function_.value_bytes_ = round_up(function_.value_bytes_, alignment) + bytes;
    return function_.value_bytes_ - bytes;
  }

  // An argument is read as a whole word.
  static int32_t slot_bytes(Type type) { return std::max(type.padded_bytes(), 8); }

  int32_t allocate(int32_t bytes, bool is_lasting) {
    std::vector<int32_t>& free = free_slots_[bytes];
    if (is_lasting || free.empty()) return reserve(bytes, std::min(bytes & -bytes, 32));
    const int32_t at = free.back();
    free.pop_back();
    return at;
  }

  int32_t slot_of(int32_t id, Type type) {
    Value& held = value(id);
    if (held.at < 0) held.at = allocate(held.bytes = slot_bytes(type), held.is_lasting);
    return held.at;
  }

  int32_t temporary(Type type) {
    return dying_.emplace_back(allocate(slot_bytes(type), false), slot_bytes(type)).first;
  }

  int32_t reserve_constant(int32_t bytes) {
    require(constant_bytes_ <= kMostFrameBytes);
    return -(constant_bytes_ = round_up(constant_bytes_ + bytes, std::min(bytes & -bytes, 32)));
  }

  int32_t constant(Type type, const auto& lanes) {
    std::string bytes(slot_bytes(type), 0);
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      std::memcpy(&bytes[lane * type.lane_bytes()], &lanes[lane], type.lane_bytes());
    }
    const auto [entry, is_new] = constants_.try_emplace(std::move(bytes));
    return is_new ? entry->second = reserve_constant(slot_bytes(type)) : entry->second;
  }

  int32_t import(std::string_view name) {
    const size_t known = std::ranges::find(function_.imports_, name) - function_.imports_.begin();
    if (known == function_.imports_.size()) {
      function_.imports_.emplace_back(name);
      function_.import_slots_.push_back(reserve_constant(8));
    }
    return function_.import_slots_[known];
  }

  std::vector<int64_t>& literals(Type listed) {
    literals_.clear();
    const bool is_list = words_.take('<');
    while (is_list && std::ssize(literals_) < listed.lanes) literals_.push_back(words_.literal(words_.type()));
    if (!is_list) literals_.assign(listed.lanes, words_.literal(words_.take("splat") ? words_.type() : listed));
    return literals_;
  }

  Operand operand(Type type) {
    if (!words_.take('%')) {
      const int32_t at = words_.take('@') ? import(words_.next()) : constant(type, literals(type));
      return {{type, at}, at};
    }
    const int32_t id = number(words_.next().substr(1)), at = slot_of(id, type);
    if (Value& used = value(id); !used.is_lasting && used.last_use == line_) {
      dying_.emplace_back(at, used.bytes);
      used.last_use = -1;
    }
    return {{type, at}, id};
  }

  Operand operand() { return operand(words_.type()); }
  int32_t result(Type type) { return slot_of(defined_, type); }

  int32_t label() {
    words_.take("label");
    words_.take('%');
    return block_number(words_.next());
  }

  static int32_t block_number(std::string_view name) { return name == "entry" ? 0 : number(name.substr(1)); }

  void add(Step step) {
    require(step.run);
    writer_.call(step);
  }

  void add_map(std::string_view name, Type type, int32_t to, int32_t a, int32_t b, int32_t c) {
    if (!writer_.lanewise(name, type, to, a, b, c)) add({lanewise(name, type), to, a, b, c, type.lanes});
  }

  int32_t add_splat(Typed to, int32_t scalar) {
    if (!writer_.splat(to, scalar)) add({splat(to.type), to.at, scalar, 0, 0, to.type.lanes});
    return to.at;
  }

  int32_t add_conversion(std::string_view name, Typed from, Typed to) {
    if (!writer_.conversion(name, from, to)) {
      add({conversion(name, from.type, to.type), to.at, from.at, from.at, from.at, to.type.lanes});
    }
    return to.at;
  }

  // The result's lanes are at these offsets, which lie in the two operands.
  void add_permutation(Type type, std::vector<int64_t>& places, Typed a, Typed b) {
    const Typed to = {type, result(type)};
    if (type.lanes == 1) return writer_.move(to.at, places[0], type.lane_bytes());
    if (std::ranges::count(places, places[0]) == type.lanes) {
      add_splat(to, places[0]);
    } else if (!writer_.permutation(to, places, a, b)) {
      add({permutation(type), to.at, constant({Element::kI32, type.lanes}, places), 0, 0, type.lanes});
    }
  }

  int32_t with_lanes(Typed scalar, int32_t lanes) {
    const Type wide = {scalar.type.element, lanes};
    return scalar.type.lanes == lanes ? scalar.at : add_splat({wide, temporary(wide)}, scalar.at);
  }

  int32_t as_index(Typed index) {
    const Type wide = {Element::kI64, index.type.lanes};
    return index.type.element == Element::kI64 ? index.at : add_conversion("sext", index, {wide, temporary(wide)});
  }

  void read_signature() {
    words_ = Words(lines_[0]);
    require(words_.take("define"));
    words_.type(), words_.next();
    while (!words_.take("nounwind")) {
      const Operand parameter = operand();
      function_.parameters_.push_back({parameter.at, parameter.type.padded_bytes()});
    }
  }

  void read_line(std::string_view line) {
    if (line.ends_with(':')) {
      starts_[block_ = block_number(line.substr(0, line.size() - 1))] = writer_.position();
      return;
    }
    if (is_dead(defined_ = defined_by(line))) return;
    words_ = Words(defined_ ? line.substr(line.find('=') + 1) : line);
    const std::string_view name = words_.next();
    if (name == "getelementptr") return read_offset();
    if (name == "load") return read_load();
    if (name == "store") return read_store();
    if (name == "call") return read_call();
    if (name == "shufflevector") return read_shuffle();
    if (name == "insertelement") return read_insertion();
    if (name == "extractelement") return read_extraction();
    if (name == "select") return read_select();
    if (name == "br") return read_branch();
    if (name == "phi") return read_phi();
    if (name == "alloca") return read_alloca();
    if (name == "ret") return read_return();
    read_arithmetic(name);
  }

  void read_arithmetic(std::string_view name) {
    const bool compares = name == "icmp" || name == "fcmp";
    if (compares) name = words_.next();
    if (name == "add") words_.take("nsw");
    const Operand a = operand(name == "zext" ? words_.type_or_bits() : words_.type());
    if (words_.take("to")) return read_conversion(name, a);
    const Operand b = name == "fneg" ? a : operand(a.type);
    add_map(name, a.type, result({compares ? Element::kMask : a.type.element, a.type.lanes}), a.at, b.at, b.at);
    // With equality, the instruction would choose the wrong one of two zeros.
    const bool has_nonzero = (a.at < 0 || b.at < 0) && literals_[0] << (65 - 8 * a.type.lane_bytes()) != 0;
    if (name == "olt" || name == "ogt" || (has_nonzero && (name == "ole" || name == "oge"))) {
      value(defined_).compared[0] = a.identity, value(defined_).compared[1] = b.identity;
    }
  }

  void read_conversion(std::string_view name, const Operand& a) {
    if (name == "bitcast" && a.type.element == Element::kMask) {
      const Type bits = words_.type_or_bits();
      require(bits.lanes == 1 && !bits.is_float());
      return add({mask_bits, result(bits), a.at, 0, 0, a.type.lanes});
    }
    const Type to = words_.type();
    if (name == "bitcast") {
      require(to.element != Element::kMask);
      return writer_.move(result(to), a.at, std::min(a.type.padded_bytes(), to.padded_bytes()));
    }
    add_conversion(name, a, {to, result(to)});
  }

  void read_select() {
    const Operand condition = operand(), a = operand(), b = operand();
    const int32_t identities[] = {a.identity, b.identity};
    const bool is_extreme =
        condition.identity > 0 && std::ranges::is_permutation(value(condition.identity).compared, identities);
    const int32_t mask = with_lanes(condition, a.type.lanes), to = is_extreme ? temporary(a.type) : result(a.type);
    add_map("select", a.type, to, mask, a.at, b.at);
    // It does to a subnormal number what arithmetic does.
    if (is_extreme) add_map("flush", a.type, result(a.type), to, to, to);
  }

  void read_offset() {
    const Type element = words_.type();
    const Operand base = operand(), index = operand();
    const Type pointers = {Element::kI64, std::max(base.type.lanes, index.type.lanes)};
    require(element.element != Element::kMask && element.lanes == 1);
    if (pointers.lanes == 1) return writer_.offset(result(pointers), base.at, index, element.lane_bytes());
    const int32_t a = with_lanes(base, pointers.lanes);
    const int32_t b = with_lanes({{Element::kI64, index.type.lanes}, as_index(index)}, pointers.lanes);
    literals_.assign(pointers.lanes, element.lane_bytes());
    add_map("index", pointers, result(pointers), a, b, constant(pointers, literals_));
  }

  void read_load() {
    const bool is_atomic = words_.take("atomic");
    const Type loaded = words_.type();
    require(is_atomic ? loaded.padded_bytes() == 1 : loaded.element != Element::kMask);
    const int32_t to = result(loaded), pointer = operand().at;
    is_atomic ? add({poll, to, pointer}) : writer_.load({loaded, to}, pointer);
  }

  void read_store() {
    const Operand stored = operand();
    require(stored.type.element != Element::kMask);
    writer_.store(stored, operand().at);
  }

  void read_shuffle() {
    const Operand a = operand(), b = operand();
    const Type picks = words_.type();
    const int32_t lanes = a.type.lanes, size = a.type.lane_bytes();
    std::vector<int64_t>& places = literals(picks);
    for (int64_t& at : places) at = at < lanes ? a.at + std::max<int64_t>(at, 0) * size : b.at + (at - lanes) * size;
    add_permutation({a.type.element, picks.lanes}, places, a, b);
  }

  void read_insertion() {
    const Operand vector = operand(), scalar = operand();
    const int64_t position = words_.literal(words_.type());
    literals_.clear();
    for (int32_t lane = 0; lane < vector.type.lanes; ++lane) {
      literals_.push_back(lane == position ? scalar.at : vector.at + lane * vector.type.lane_bytes());
    }
    add_permutation(vector.type, literals_, vector, scalar);
  }

  void read_extraction() {
    const Operand vector = operand(), position = operand();
    const Type scalar = {vector.type.element};
    if (position.at < 0) {
      const int32_t lane = std::min<uint64_t>(literals_[0], vector.type.lanes - 1);
      return writer_.move(result(scalar), vector.at + lane * scalar.lane_bytes(), scalar.lane_bytes());
    }
    add({extraction(scalar), result(scalar), vector.at, as_index(position), 0, vector.type.lanes});
  }

  void read_call() {
    const Type returned = words_.type();
    require(words_.take('@'));
    std::string_view name = words_.next();
    std::vector<Operand> given;
    while (words_.peek()) given.push_back(operand());
    require(!given.empty() && given.size() <= kMostWords);
    const int32_t to = defined_ ? result(returned) : 0, count = given.size();
    const auto at = [&](int32_t position) { return given[std::min(position, count - 1)].at; };
    if (name.starts_with("keel_")) {
      literals_.clear();
      for (const Operand& argument : given) {
        require(defined_ || (argument.type.element == Element::kI64 && argument.type.lanes == 1));
        literals_.push_back(argument.at);
      }
      return add({call, to, import(name), constant({Element::kI32, count}, literals_), 0, count});
    }
    if (!name.starts_with("llvm.")) {
      require(count <= 2 && returned.lanes == 1 && given.back().type.element == returned.element);
      return add({library_call(returned), to, import(name), at(0), at(1)});
    }
    name.remove_prefix(5);
    if (name.starts_with("prefetch.")) return;
    if (name.starts_with("vector.reduce.or.") && returned.element == Element::kMask) {
      return writer_.any(to, given[0]);
    }
    if (const bool is_dense = name.starts_with("masked.load."); is_dense || name.starts_with("masked.gather.")) {
      // The builder asks for zeros in the other lanes.
      if (is_dense && writer_.masked_load({returned, to}, at(0), at(2))) return;
      return add({masked_load(returned, is_dense), to, at(0), at(3), at(2), returned.lanes});
    }
    if (const bool is_dense = name.starts_with("masked.store."); is_dense || name.starts_with("masked.scatter.")) {
      if (is_dense && writer_.masked_store(given[0], at(1), at(3))) return;
      return add({masked_store(given[0].type, is_dense), 0, at(1), at(0), at(3), given[0].type.lanes});
    }
    // An intrinsic's flag changes nothing here.
    const auto lanes_at = [&](int32_t position) {
      return given.back().type.element == returned.element ? at(position) : at(0);
    };
    require(defined_);
    add_map(name.substr(0, name.find('.')), returned, to, at(0), lanes_at(1), lanes_at(2));
  }

  void read_alloca() {
    const int32_t bytes = number(words_.next());
    require(words_.take("x") && words_.take("i8"));
    add({address_of, result({Element::kI64}), reserve(bytes, kAlignment)});
  }

  void read_branch() {
    if (words_.peek() != 'l') jumps_.push_back({writer_.branch(operand().at), block_, label()});
    jumps_.push_back({writer_.jump(), block_, label()});
  }

  // A carry is updated where it lies, if that happens in the loop's last block and nothing then needs its old value.
  void share_slot(Type type, Words arrival) {
    if (!arrival.take('%') || type.lane_bytes() < 4) return;
    const int32_t next = number(arrival.next().substr(1)), line = value(next).line;
    if (value(next).at >= 0 || line <= line_ || line < value(defined_).last_need || !is_update(line)) return;
    const int32_t at = result(type);
    if (arrival.take('%') && is_in(line, arrival.next())) value(next).at = at;
  }

  void read_phi() {
    const Type joined = words_.type();
    while (words_.peek()) {
      share_slot(joined, words_);
      const int32_t from = operand(joined).at;
      const int32_t origin = label(), to = result(joined);
      if (to != from) arrivals_[{origin, block_}].push_back({to, from, joined.padded_bytes()});
    }
  }

  void read_return() {
    if (const Type returned = words_.type(); returned.element != Element::kVoid) {
      require(!function_.result_.bytes);
      function_.result_ = {operand(returned).at, returned.padded_bytes()};
    }
    writer_.leave();
  }

  // A jump to a block with phis goes by way of their moves, which happen all at once.
  void connect_blocks() {
    for (const Jump& edge : jumps_) {
      require(starts_.contains(edge.to));
      int32_t target = starts_[edge.to];
      if (const auto found = arrivals_.find({edge.from, edge.to}); found != arrivals_.end()) {
        const int32_t first = writer_.position();
        std::vector<Move> moves = found->second;
        for (auto move = moves.begin(); move != moves.end(); ++move) {
          if (std::ranges::find(moves.begin(), move, move->from, &Move::to) == move) continue;
          const int32_t saved = allocate(move->bytes, true);
          writer_.move_in_frame(saved, std::exchange(move->from, saved), move->bytes);
        }
        for (const Move& move : moves) writer_.move_in_frame(move.to, move.from, move.bytes);
        writer_.aim(writer_.jump(), target);
        target = first;
      }
      writer_.aim(edge.end, target);
    }
  }

  Function& function_;
  Writer writer_;
  // Where the reader stands.
  int32_t line_ = 0, block_ = 0, defined_ = 0;
  Words words_;
  // The lanes of the last constant that was read.
  std::vector<int64_t> literals_;
  std::unordered_map<std::string, int32_t> constants_;
  int32_t constant_bytes_ = 0;
  // By their size.
  std::unordered_map<int32_t, std::vector<int32_t>> free_slots_;
  // The offsets and sizes of the slots that are free after this line.
  std::vector<std::pair<int32_t, int32_t>> dying_;
  std::unordered_map<int32_t, int32_t> starts_;
  std::vector<Jump> jumps_;
  std::map<std::pair<int32_t, int32_t>, std::vector<Move>> arrivals_;
};

std::unique_ptr<Function> Function::read(std::string_view text) {
  if (!has_steps()) return nullptr;
  auto function = std::make_unique<Function>();
  try {
    Reader(text, *function);
  } catch (const Unsupported&) {
    return nullptr;
  }
  return function;
}

}  // namespace keel::interpreter
