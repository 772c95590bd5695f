// Reads the encoded form of a program, trusting none of it. plan/encode.py describes the format.
#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "xla_ffi/runtime/handler.h"
#include "xla_ffi/runtime/narrow_types.h"
#include "xla_ffi/runtime/program.h"
#include "xla_ffi/runtime/thread_pool.h"
#include "xla_ffi/runtime/user_call.h"

namespace keel {
namespace {

constexpr std::string_view kMagic = "KEELPRG1";
// Added to the type of a port whose elements share bytes.
constexpr int64_t kPacked = 64;
// The loader and the flattener recurse on nesting.
constexpr int kMaxDepth = 400;
constexpr size_t kMaxWorkers = 4096;
// More than any address space holds, and small enough that sums of a few cannot overflow.
constexpr int64_t kMaxBytes = int64_t{1} << 60;

enum Space { kArgument, kResult, kConstant, kArena, kWorker };
enum Tag { kLaunch, kCall, kCopy, kWhile, kRepeat, kCase, kPackingLaunch, kParallel };

void require(bool condition, const char* complaint) {
  if (!condition) throw Error(Code::kInvalidArgument, std::string("The program is malformed: ") + complaint + ".");
}

class Loader {
 public:
  Loader(std::string_view encoded, Program& program) : rest_(encoded), program_(program) {}

  void load() {
    require(take(kMagic.size()) == kMagic, "it is not in this version's format");
    program_.arena_bytes = below(kMaxBytes, "the arena is too large");
    program_.estimated_seconds = std::bit_cast<double>(word());
    require(program_.estimated_seconds >= 0, "its time estimate is no time");
    require(word() == std::ssize(program_.imports.kernels), "the number of kernels is not that of the imports");
    require(word() == std::ssize(program_.imports.handlers), "the number of handlers is not that of the imports");
    for (size_t n = count(); n > 0; --n) program_.arguments.push_back(port());
    donated_.resize(program_.arguments.size());
    for (size_t n = count(); n > 0; --n) program_.results.push_back(result());
    for (size_t n = count(); n > 0; --n) {
      const std::string_view bytes = blob();
      program_.constants.push_back(Allocator::shared().allocate(bytes.size()));
      copy_bytes(program_.constants.back().data(), bytes.data(), bytes.size());
    }
    program_.instructions = flatten(list(0));
    require(rest_.empty(), "bytes follow its end");
  }

 private:
  std::string_view take(size_t bytes) {
    require(bytes <= rest_.size(), "it is cut short");
    return std::exchange(rest_, rest_.substr(bytes)).substr(0, bytes);
  }

  int64_t word() {
    int64_t value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  int64_t below(int64_t limit, const char* complaint) {
    const int64_t value = word();
    require(value >= 0 && value < limit, complaint);
    return value;
  }

  // Of things that take at least a word each.
  size_t count() { return below(std::min<size_t>(rest_.size() / 8, 1 << 28), "a count exceeds what follows it"); }

  std::string_view blob() {
    const size_t bytes = below(kMaxBytes, "it is cut short");
    return take((bytes + 7) / 8 * 8).substr(0, bytes);
  }

  XLA_FFI_DataType dtype() { return dtype_of(below(kPacked, "an element type is unknown")); }

  XLA_FFI_DataType dtype_of(int code) {
    require(element_bytes(code) > 0, "an element type is unknown");
    return static_cast<XLA_FFI_DataType>(code);
  }

  // Appends the extents, and gives the array's size in bytes.
  size_t shape(XLA_FFI_DataType type, std::vector<int64_t>& extents) {
    int64_t bytes = element_bytes(type);
    bool empty = false;
    for (size_t n = count(); n > 0; --n) {
      const int64_t extent = extents.emplace_back(below(kMaxBytes, "an extent is out of range"));
      empty |= extent == 0;
      require(extent <= kMaxBytes / bytes, "an array is too large");
      bytes *= std::max<int64_t>(extent, 1);
    }
    return empty ? 0 : bytes;
  }

  Port port() {
    const int code = below(2 * kPacked, "an element type is unknown");
    Port port{dtype_of(code % kPacked)};
    port.bytes = shape(port.dtype, port.shape);
    if (code >= kPacked) {
      require(packed_bits(port.dtype) > 0, "an element type is unknown");
      port.bytes = packed_bytes(port.bytes, packed_bits(port.dtype));
    }
    return port;
  }

  Port result() {
    Port result = port();
    result.donor = below(program_.arguments.size() + 1, "a donor is no argument") - 1;
    if (result.donor >= 0) {
      require(program_.arguments[result.donor].bytes == result.bytes, "a donor has another size than its result");
      require(!donated_[result.donor], "an argument is donated twice");
      donated_[result.donor] = true;
    }
    return result;
  }

  uint32_t operand(bool written) {
    const int64_t space = below(kWorker + 1, "a space is unknown");
    const size_t counts[] = {program_.arguments.size(), program_.results.size(), program_.constants.size(), 1,
                             open_.size()};
    const size_t index = below(counts[space], "an operand names no buffer");
    Operand operand;
    operand.buffer = index;
    for (int64_t earlier = 0; earlier < space; ++earlier) operand.buffer += counts[earlier];
    operand.offset = below(kMaxBytes, "an offset is out of range");
    operand.dtype = dtype();
    operand.first_dimension = program_.dimensions.size();
    operand.bytes = shape(operand.dtype, program_.dimensions);
    operand.rank = program_.dimensions.size() - operand.first_dimension;
    const size_t capacity = space == kArgument   ? program_.arguments[index].bytes
                            : space == kResult   ? program_.results[index].bytes
                            : space == kConstant ? program_.constants[index].bytes()
                            : space == kArena    ? program_.arena_bytes
                                                 : open_[index].arena_bytes;
    require(operand.offset + operand.bytes <= capacity, "an operand reaches past its buffer");
    const bool is_own = open_.empty() ? space == kResult || space == kArena : operand.buffer == open_.back().buffer;
    require(!written || operand.bytes == 0 || is_own, "a task writes what is read-only");
    program_.operands.push_back(operand);
    return program_.operands.size() - 1;
  }

  uint32_t selector(size_t bytes) {
    const uint32_t index = operand(false);
    require(program_.operands[index].bytes == bytes, "a predicate or a branch index has the wrong size");
    return index;
  }

  void attributes(Attributes& into, int depth) {
    require(depth < kMaxDepth, "attributes nest too deeply");
    for (size_t n = count(); n > 0; --n) {
      const std::string_view name = blob();
      const int64_t type = word();
      if (type == XLA_FFI_AttrType_DICTIONARY) {
        attributes(into.add_dictionary(name), depth + 1);
      } else if (type == XLA_FFI_AttrType_STRING) {
        into.add_string(name, blob());
      } else {
        const XLA_FFI_DataType element = dtype();
        const std::string_view bytes = blob();
        if (type == XLA_FFI_AttrType_SCALAR && bytes.size() == element_bytes(element)) {
          into.add_scalar(name, element, bytes);
        } else {
          require(type == XLA_FFI_AttrType_ARRAY && bytes.size() % element_bytes(element) == 0, "an attribute is bad");
          into.add_array(name, element, bytes);
        }
      }
    }
  }

  // The one attribute of handlers/launch.cc.
  void launch_attribute(Attributes& into, Task& task, bool packs) {
    const std::vector<uintptr_t>& kernels = program_.imports.kernels;
    std::vector<int64_t> words = {reinterpret_cast<int64_t>(&kernels[below(kernels.size(), "a kernel is unknown")])};
    const int64_t chunks = words.emplace_back(below(kMaxBytes, "a chunk count is out of range"));
    const int64_t grain = words.emplace_back(std::max<int64_t>(below(INT64_MAX, "a grain is out of range"), 1));
    const size_t scratch = words.emplace_back(below(int64_t{1} << 48, "worker scratch is too large"));
    words.push_back(packs ? below(program_.arguments.size(), "a packed copy is of no argument") : -1);
    words.push_back(packs ? word() : 0);
    words.push_back(packs ? below(kMaxBytes, "a packed copy is too large") : 0);
    program_.packs_arguments |= packs;
    for (size_t n = count(); n > 0; --n) words.push_back(word());
    into.add_array("launch", XLA_FFI_DataType_S64, {reinterpret_cast<const char*>(words.data()), words.size() * 8});
    task.is_shareable = chunks > grain && thread_count() > 1;
    if (scratch > 0) {
      size_t threads = std::min<int64_t>(thread_count(), (chunks - 1) / grain + 1);
      for (const Region& region : open_) threads = std::min<size_t>(thread_count(), threads * region.workers);
      program_.scratch_bytes = std::max(program_.scratch_bytes, scratch * threads);
    }
  }

  void call(int64_t tag, uint32_t site, Task& task) {
    static XLA_FFI_Handler *const launch = find_handler("keel_launch"), *const copy = find_handler("keel_copy"),
                                  *const meet = find_handler("keel_gather_blocks");
    CallTask call{
        .first_operand = static_cast<uint32_t>(program_.operands.size()), .stream = task.stream, .site = site};
    for (size_t n = call.inputs = count(); n > 0; --n) operand(false);
    for (size_t n = call.outputs = count(); n > 0; --n) operand(true);
    Attributes& own = program_.attributes.emplace_back();
    call.attributes = &own;
    if (tag == kLaunch || tag == kPackingLaunch) {
      call.handler = launch;
      launch_attribute(own, task, tag == kPackingLaunch);
    } else if (tag == kCopy) {
      call.handler = copy;
      const Operand* both = program_.operands.data() + call.first_operand;
      require(call.inputs == 1 && call.outputs == 1 && both[0].bytes == both[1].bytes, "a copy changes the size");
    } else {
      const Imports::Handler& handler =
          program_.imports.handlers[below(program_.imports.handlers.size(), "a handler is unknown")];
      // It takes a code address from its attribute.
      require(handler.function && handler.function != launch, "a handler cannot be called");
      call.handler = handler.function;
      call.closure = handler.closure;
      program_.calls_host |= task.needs_caller = handler.closure != nullptr;
      program_.calls_users |= task.is_users = handler.is_users;
      if (handler.is_users && !handler.closure) call.users_handler = std::exchange(call.handler, call_users_handler);
      attributes(own, 0);
      if (handler.function == meet) {
        const Operand* both = program_.operands.data() + call.first_operand;
        require(!open_.empty() && open_.back().is_lockstep, "only blocks in lockstep can meet");
        require(call.inputs == 1 && call.outputs == 1 && both[0].bytes > 0 && both[1].bytes % both[0].bytes == 0 &&
                    both[1].bytes / both[0].bytes == open_.back().workers,
                "a meeting must give a part for each block");
        task.kind = Task::kMeet;
      }
    }
    task.subject = program_.calls.size();
    program_.calls.push_back(call);
  }

  void region(Task& task, int depth) {
    Region region{};
    region.count = below(INT32_MAX, "a region has too many blocks");
    region.grain = std::max<int64_t>(below(INT32_MAX, "a grain is out of range"), 1);
    region.is_lockstep = word();
    const Operand arenas = program_.operands[region.arenas = operand(true)];
    require(arenas.rank == 2 && arenas.bytes > 0, "a region needs an arena for each worker");
    region.workers = program_.dimensions[arenas.first_dimension];
    region.arena_bytes = arenas.bytes / region.workers;
    require(region.workers <= kMaxWorkers, "a region has too many workers");
    require(!region.is_lockstep || region.workers == size_t(region.count), "blocks in lockstep need an arena each");
    require(std::ranges::none_of(open_, &Region::is_lockstep), "blocks in lockstep hold a region");
    region.buffer = program_.arena_buffer() + 1 + open_.size();
    for (size_t n = count(); n > 0; --n) region.results.push_back({.whole = operand(true)});
    open_.push_back(region);
    region.index = operand(true);
    require(program_.operands[region.index].bytes == sizeof(int32_t), "a block's number has the wrong size");
    for (Region::Result& result : region.results) {
      const size_t part = program_.operands[result.part = operand(false)].bytes;
      const size_t whole = program_.operands[result.whole].bytes;
      result.rows = below(kMaxBytes, "a count of rows is out of range");
      require(result.rows > 0 && part % result.rows == 0 && whole % result.rows == 0 && part <= whole,
              "a block's result is no part of the whole");
    }
    task.lists.push_back(list(depth + 1));
    open_.pop_back();
    region.end_of_operands = program_.operands.size();
    program_.most_workers = std::max(program_.most_workers, region.workers);
    task.kind = Task::kParallel;
    task.subject = program_.regions.size();
    program_.regions.push_back(std::move(region));
  }

  std::vector<Task> list(int depth) {
    require(depth < kMaxDepth, "control flow nests more than 400 deep");
    std::vector<Task> tasks;
    for (size_t position = 0, size = count(); position < size; ++position) {
      Task& task = tasks.emplace_back();
      const int64_t tag = below(kParallel + 1, "a kind of task is unknown");
      task.stream = below(UINT32_MAX, "a stream is out of range");
      const uint32_t site = below(UINT32_MAX, "a site is out of range");
      for (size_t n = count(); n > 0; --n) task.waits.push_back(below(position, "a task waits for a later one"));
      require(open_.empty() || task.stream == 0, "a block has several streams");
      size_t lists = 0;
      if (tag == kWhile) {
        task.kind = Task::kWhile;
        task.subject = selector(1);
        lists = 2;
      } else if (tag == kRepeat) {
        task.kind = Task::kRepeat;
        task.trip_count = below(INT64_MAX, "a trip count is negative");
        lists = 1;
      } else if (tag == kCase) {
        task.kind = Task::kCase;
        task.subject = selector(4);
        require((lists = count()) > 0, "a case has no branch");
      } else if (tag == kParallel) {
        region(task, depth);
      } else {
        call(tag, site, task);
      }
      for (; lists > 0; --lists) task.lists.push_back(list(depth + 1));
    }
    return tasks;
  }

  std::string_view rest_;
  Program& program_;
  std::vector<bool> donated_;
  // The regions round the tasks that are being read.
  std::vector<Region> open_;
};

}  // namespace

std::shared_ptr<Program> Program::load(std::string_view encoded, Imports imports) {
  auto program = std::make_shared<Program>();
  program->imports = std::move(imports);
  Loader(encoded, *program).load();
  program->publish();
  return program;
}

}  // namespace keel
