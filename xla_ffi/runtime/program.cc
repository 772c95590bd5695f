#include "xla_ffi/runtime/program.h"

#include <algorithm>
#include <map>

#include "xla_ffi/runtime/error.h"
#include "xla_ffi/runtime/instance.h"
#include "xla_ffi/runtime/system.h"

namespace keel {
namespace {

// Needs the free-list mutex.
std::map<int64_t, std::weak_ptr<const Program>>& published() {
  static auto* programs = std::make_unique<std::map<int64_t, std::weak_ptr<const Program>>>().release();
  return *programs;
}

}  // namespace

Program::Program() = default;

Program::~Program() {
  const std::lock_guard lock(free_list_mutex());
  published().erase(key);
}

void Program::publish() {
  // Keys start at the time of day, so that one that was saved by another process names nothing here.
  static int64_t last = std::chrono::system_clock::now().time_since_epoch().count();
  const std::lock_guard lock(free_list_mutex());
  published()[key = ++last] = weak_from_this();
}

std::shared_ptr<const Program> Program::find(int64_t key) {
  const std::lock_guard lock(free_list_mutex());
  const auto found = published().find(key);
  return found == published().end() ? nullptr : found->second.lock();
}

std::string Program::describe(uint32_t call) const {
  const std::string site = imports.describe ? imports.describe(calls[call].site) : "";
  const std::string task = "task " + std::to_string(call);
  return site.empty() ? task : site + " (" + task + ")";
}

std::string Program::describe_largest_arrays() const {
  constexpr size_t kListed = 5;
  std::vector<std::pair<const Operand*, uint32_t>> made;
  for (uint32_t index = 0; index < calls.size(); ++index) {
    const CallTask& call = calls[index];
    for (uint32_t i = 0; i < call.outputs; ++i)
      made.emplace_back(&operands[call.first_operand + call.inputs + i], index);
  }
  std::ranges::stable_sort(made, std::greater(), [](const auto& entry) { return entry.first->bytes; });
  std::string text;
  for (const auto& [operand, call] : std::span(made).first(std::min(kListed, made.size()))) {
    text += "\n  " + format_bytes(operand->bytes) + ", shape [";
    for (uint32_t axis = 0; axis < operand->rank; ++axis) {
      text += (axis ? "," : "") + std::to_string(dimensions[operand->first_dimension + axis]);
    }
    text += "], made by " + describe(call);
  }
  return text;
}

}  // namespace keel
