// Encodes programs over one array of 64-bit cells, which is their only result.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "xla_ffi/runtime/executor.h"

namespace keel {

inline constexpr int64_t kCells = 16;
using Words = std::vector<int64_t>;
using Cells = std::vector<uint64_t>;

inline Words operator+(Words left, const Words& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

inline Words sequence(const std::vector<Words>& items) {
  Words words = {std::ssize(items)};
  for (const Words& item : items) words = std::move(words) + item;
  return words;
}

inline Words counted(const Words& words) { return Words{std::ssize(words)} + words; }

// Cells from kCells on are in the arena.
inline Words cell(int64_t index, int64_t dtype = XLA_FFI_DataType_U64) {
  return {index < kCells ? 1 : 3, 0, index % kCells * 8, dtype, 0};
}

inline Words array_attribute(std::string name, const Words& values) {
  int64_t packed = 0;
  std::memcpy(&packed, name.data(), name.size());
  return Words{std::ssize(name), packed, XLA_FFI_AttrType_ARRAY, XLA_FFI_DataType_S64, 8 * std::ssize(values)} + values;
}

struct Place {
  Words header(int64_t tag) const { return Words{tag, stream, site} + counted(waits); }

  int64_t stream = 0;
  Words waits;
  int64_t site = 0;
};

inline Words launch(Place place, std::vector<Words> inputs, std::vector<Words> outputs, int64_t chunks, Words extents) {
  return place.header(0) + sequence(inputs) + sequence(outputs) + Words{0, chunks, 1, 64} + counted(extents);
}

inline Words call(Place place, int64_t handler, std::vector<Words> inputs, std::vector<Words> outputs,
                  std::vector<Words> attributes = {}) {
  return place.header(1) + sequence(inputs) + sequence(outputs) + Words{handler} + sequence(attributes);
}

inline Words copy(Place place, int64_t from, int64_t to) {
  return place.header(2) + sequence({cell(from)}) + sequence({cell(to)});
}

inline Words loop(Place place, int64_t predicate, std::vector<Words> condition, std::vector<Words> body) {
  return place.header(3) + cell(predicate, XLA_FFI_DataType_PRED) + sequence(condition) + sequence(body);
}

inline Words repeat(Place place, int64_t trips, std::vector<Words> body) {
  return place.header(4) + Words{trips} + sequence(body);
}

inline Words branch(Place place, int64_t index, std::vector<Words> lists) {
  return place.header(5) + cell(index, XLA_FFI_DataType_S32) + sequence(lists);
}

// A cell of the arena of a region's worker.
inline Words own_cell(int64_t index, int64_t dtype = XLA_FFI_DataType_U64) { return {4, 0, index * 8, dtype, 0}; }

// Each worker has four cells. The first gets the block's number, and the second goes to that cell of the result.
inline Words parallel(Place place, int64_t count, int64_t workers, bool is_lockstep, std::vector<Words> body) {
  const Words arenas = {3, 0, 0, XLA_FFI_DataType_U64, 2, workers, 4},
              whole = {1, 0, 0, XLA_FFI_DataType_U64, 1, count};
  return place.header(7) + Words{count, 1, is_lockstep} + arenas + sequence({whole}) +
         own_cell(0, XLA_FFI_DataType_S32) + own_cell(1) + Words{1} + sequence(body);
}

inline std::string encode(const std::vector<Words>& tasks, const Imports& imports) {
  const Words words = Words{8 * kCells, 0, std::ssize(imports.kernels), std::ssize(imports.handlers), 0} +
                      sequence({{XLA_FFI_DataType_U64, 1, kCells, 0}}) + Words{0} + sequence(tasks);
  return "KEELPRG1" + std::string(reinterpret_cast<const char*>(words.data()), 8 * words.size());
}

inline std::shared_ptr<Program> load(const std::vector<Words>& tasks, const Imports& imports) {
  return Program::load(encode(tasks, imports), imports);
}

// One array of cells for each device.
inline std::vector<Cells> run(const Program& program, std::vector<Cells> devices, CancelFlag&& cancel = 0) {
  std::vector<void*> ports;
  std::vector<Binding> bindings;
  for (Cells& cells : devices) ports.push_back(cells.data());
  for (void*& port : ports) bindings.push_back({{&port, 1}, &Allocator::shared()});
  execute(program, bindings, cancel);
  return devices;
}

}  // namespace keel
