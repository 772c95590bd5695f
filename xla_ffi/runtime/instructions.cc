#include "xla_ffi/runtime/instructions.h"

#include <algorithm>
#include <map>
#include <optional>
#include <span>
#include <utility>

namespace keel {
namespace {

class Flattener {
 public:
  Instructions finish(const std::vector<Task>& tasks) {
    add_whole(tasks);
    return std::move(out_);
  }

 private:
  void add_whole(const std::vector<Task>& tasks) {
    const std::optional<uint32_t> pacer = add_pacer({&tasks, 1});
    add_list(tasks);
    add_lap(pacer);
    emit(Instruction::kFinish);
  }

  static const Task* find_host_call(const Task& task) {
    for (const std::vector<Task>& list : task.lists) {
      for (const Task& inner : list) {
        if (const Task* found = find_host_call(inner)) return found;
      }
    }
    return task.needs_caller ? &task : nullptr;
  }

  uint32_t here() const { return out_.code.size(); }

  uint32_t emit(Instruction::Opcode opcode, uint32_t subject = 0, uint32_t target = 0) {
    out_.code.push_back({opcode, subject, target});
    return here() - 1;
  }

  uint32_t add_event(uint32_t parties) {
    out_.events.push_back({parties});
    return out_.events.size() - 1;
  }

  // Those in inner loops have pacers of their own.
  static void find_shareable(std::span<const std::vector<Task>> lists, std::vector<uint32_t>& calls) {
    for (const std::vector<Task>& list : lists) {
      for (const Task& task : list) {
        if (task.is_shareable) calls.push_back(task.subject);
        if (task.kind == Task::kCase) find_shareable(task.lists, calls);
      }
    }
  }

  std::optional<uint32_t> add_pacer(std::span<const std::vector<Task>> lists) {
    std::vector<uint32_t> calls;
    find_shareable(lists, calls);
    if (calls.empty()) return std::nullopt;
    emit(Instruction::kEnter, out_.paced_calls.size());
    out_.paced_calls.push_back(std::move(calls));
    return out_.paced_calls.size() - 1;
  }

  void add_lap(std::optional<uint32_t> pacer) {
    if (pacer) emit(Instruction::kLap, *pacer, out_.paced_calls[*pacer].size());
  }

  void add_list(const std::vector<Task>& tasks) {
    if (std::ranges::all_of(tasks, [&](const Task& task) { return task.stream == tasks[0].stream; })) {
      for (const Task& task : tasks) add_task(task);
      return;
    }
    std::map<uint32_t, std::vector<uint32_t>> streams;
    // The event that a task starts behind, and those that it arrives at when it has finished.
    std::vector<std::optional<uint32_t>> gates(tasks.size());
    std::vector<std::vector<uint32_t>> signals(tasks.size());
    for (uint32_t position = 0; position < tasks.size(); ++position) {
      const Task& task = tasks[position];
      std::vector<uint32_t>& stream = streams[task.stream];
      for (uint32_t wait : task.waits) {
        if (tasks[wait].stream == task.stream) continue;
        if (!gates[position]) gates[position] = add_event(stream.empty() ? 0 : 1);
        ++out_.events[*gates[position]].parties;
        signals[wait].push_back(*gates[position]);
      }
      // A stream that waits for nothing starts with the list. The first one is the strand that entered it.
      if (stream.empty() && !gates[position] && position > 0) {
        emit(Instruction::kSignal, *(gates[position] = add_event(1)));
      }
      stream.push_back(position);
    }

    const uint32_t join = add_event(streams.size());
    const auto add_stream = [&](const std::vector<uint32_t>& stream) {
      for (uint32_t position : stream) {
        if (gates[position]) {
          if (position != stream.front()) emit(Instruction::kWait, *gates[position]);
          out_.events[*gates[position]].position = here();
        }
        add_task(tasks[position]);
        for (uint32_t event : signals[position]) emit(Instruction::kSignal, event);
      }
      emit(Instruction::kWait, join);
    };
    add_stream(streams.extract(tasks[0].stream).mapped());
    for (const auto& [id, stream] : streams) add_stream(stream);
    out_.events[join].position = here();
  }

  void add_task(const Task& task) {
    switch (task.kind) {
      case Task::kCall:
        if (task.needs_caller) emit(Instruction::kGoToCaller, task.subject, task.is_users);
        emit(Instruction::kCall, task.subject);
        break;
      case Task::kMeet:
        emit(Instruction::kMeet, task.subject);
        break;
      case Task::kParallel: {
        // The thread that runs a region makes its blocks' calls of Python.
        if (const Task* call = find_host_call(task)) emit(Instruction::kGoToCaller, call->subject, call->is_users);
        const uint32_t start = emit(Instruction::kParallel, task.subject);
        out_.entries.resize(std::max<size_t>(out_.entries.size(), task.subject + 1));
        out_.entries[task.subject] = here();
        add_whole(task.lists[0]);
        out_.code[start].target = here();
        break;
      }
      case Task::kWhile: {
        const std::optional<uint32_t> pacer = add_pacer(task.lists);
        const uint32_t entry = emit(Instruction::kJump);
        add_list(task.lists[1]);
        add_lap(pacer);
        out_.code[entry].target = here();
        add_list(task.lists[0]);
        emit(Instruction::kJumpIf, task.subject, entry + 1);
        break;
      }
      case Task::kRepeat: {
        const uint32_t counter = out_.trip_counts.size();
        out_.trip_counts.push_back(task.trip_count);
        emit(Instruction::kStartCount, counter);
        const std::optional<uint32_t> pacer = add_pacer(task.lists);
        const uint32_t entry = emit(Instruction::kJump);
        add_list(task.lists[0]);
        add_lap(pacer);
        out_.code[entry].target = here();
        emit(Instruction::kCountDown, counter, entry + 1);
        break;
      }
      case Task::kCase: {
        const uint32_t table = emit(Instruction::kSwitch, task.subject, task.lists.size()) + 1;
        for (size_t branch = 0; branch < task.lists.size(); ++branch) emit(Instruction::kJump);
        std::vector<uint32_t> exits;
        for (size_t branch = 0; branch < task.lists.size(); ++branch) {
          out_.code[table + branch].target = here();
          add_list(task.lists[branch]);
          exits.push_back(emit(Instruction::kJump));
        }
        for (uint32_t exit : exits) out_.code[exit].target = here();
        break;
      }
    }
  }

  Instructions out_;
};

}  // namespace

Instructions flatten(const std::vector<Task>& tasks) { return Flattener().finish(tasks); }

}  // namespace keel
