// Damages a program at random. The loader must refuse it, or else it must run within its buffers.
//
//   loader_test [mutations [seed]]
#include <algorithm>
#include <random>
#include <thread>

#include "xla_ffi/runtime/thread_pool.h"
#include "xla_ffi/tests/programs.h"
#include "xla_ffi/tests/testing.h"

namespace keel {
namespace {

void idle_kernel(void**, const int64_t*, int64_t, int64_t, void*, const CancelFlag*) {}

void touch_everything(const Call& call) {
  std::byte sum{};
  for (size_t i = 0; i < call.inputs(); ++i) {
    for (std::byte byte : std::span(call.input(i).data(), call.input(i).bytes())) sum ^= byte;
  }
  for (size_t i = 0; i < call.outputs(); ++i) std::fill_n(call.output(i).data(), call.output(i).bytes(), sum);
}

Imports imports() {
  Imports all{{reinterpret_cast<uintptr_t>(idle_kernel)}, {{as_handler<touch_everything>}}};
  for (const char* name : {"keel_all_reduce", "keel_reduce_scatter", "keel_all_gather", "keel_all_to_all",
                           "keel_permute", "keel_gather_blocks"}) {
    all.handlers.push_back({find_handler(name)});
  }
  return all;
}

std::string sample() {
  const Words row = {1, 0, 64, XLA_FFI_DataType_F32, 2, 2, 4}, half = {3, 0, 64, XLA_FFI_DataType_F32, 1, 4};
  const std::vector<Words> pair = {array_attribute("groups", {1, 0}), array_attribute("sizes", {2}),
                                   array_attribute("sources", {1, -1})};
  const Words touch = call({2}, 0, {row}, {cell(3), half}, pair);
  const Words other_row = {3, 0, 0, XLA_FFI_DataType_F32, 1, 8};
  return encode(
      {launch({}, {cell(0)}, {cell(kCells)}, 3, {7}), copy({1, {0}}, 1, 2),
       loop({0, {1}}, 0, {copy({}, 1, 0)}, {touch}), repeat({}, 2, {touch, copy({3, {0}}, 4, 5)}),
       branch({}, 6, {sequence({touch}), sequence({})}), call({}, 1, {row}, {row}, pair),
       call({}, 2, {row}, {half}, pair), call({}, 3, {half}, {row}, pair), call({}, 4, {row}, {other_row}, pair),
       call({}, 5, {row}, {other_row}, pair), parallel({}, 5, 3, false, {call({}, 0, {cell(9)}, {own_cell(1)})}),
       parallel({}, 2, 2, true, {call({}, 6, {own_cell(1)}, {{4, 0, 16, XLA_FFI_DataType_U64, 1, 2}})})},
      imports());
}

std::string mutated(std::string bytes, std::mt19937_64& random) {
  constexpr int64_t kEdges[] = {
      -1, 0, 1, 2, 3, 8, 127, 128, INT32_MAX, int64_t{1} << 32, int64_t{1} << 59, INT64_MAX, INT64_MIN};
  for (int edits = 1 + random() % 3; edits > 0 && bytes.size() >= 16; --edits) {
    const size_t at = random() % (bytes.size() / 8) * 8, other = random() % (bytes.size() / 8) * 8;
    const int64_t word = random() % 2 ? kEdges[random() % std::size(kEdges)] : random() % 40;
    switch (random() % 12) {
      case 0:
        bytes.resize(random() % bytes.size());
        break;
      case 1:
        bytes.erase(at, 8);
        break;
      case 2:
        bytes.insert(at, bytes.substr(other, random() % 12 * 8));
        break;
      case 3:
        bytes[random() % bytes.size()] ^= 1 << random() % 8;
        break;
      default:
        std::memcpy(bytes.data() + at, &word, 8);
    }
  }
  return bytes;
}

// A damaged loop may well be endless, so a thread sets this now and then.
CancelFlag cancel;

// On memory of exactly the declared sizes, so that the address sanitizer sees any step past them.
void run_within_bounds(const Program& program) {
  if (program.temporary_bytes() > 1 << 20) return;
  std::vector<std::vector<std::byte>> buffers;
  std::vector<void*> ports[2];
  for (std::vector<void*>& device : ports) {
    for (const auto* side : {&program.arguments, &program.results}) {
      for (const Port& port : *side) {
        if (port.bytes > 1 << 20) return;
        device.push_back(buffers.emplace_back(std::max<size_t>(port.bytes, 1)).data());
      }
    }
  }
  const Binding devices[] = {{ports[0], &Allocator::shared()}, {ports[1], &Allocator::shared()}};
  cancel = 0;
  execute(program, devices, cancel);
}

void known_faults_are_named() {
  const auto refusal = [](std::vector<Words> tasks) { return error_of([&] { load(tasks, imports()); }); };
  CHECK(says(refusal({copy({0, {0}}, 0, 1)}), "waits for a later one"));
  CHECK(says(refusal({call({}, 0, {{1, 0, 8 * kCells - 4, XLA_FFI_DataType_U64, 0}}, {})}), "past its buffer"));
  CHECK(says(refusal({call({}, 99, {}, {})}), "handler is unknown"));
  CHECK(says(refusal({branch({}, 0, {})}), "no branch"));
  CHECK(says(refusal({parallel({}, 2, 2, false, {copy({}, 0, 1)})}), "read-only"));
  CHECK(says(refusal({parallel({}, 3, 2, true, {})}), "an arena each"));
  CHECK(says(refusal({call({}, 6, {cell(0)}, {cell(1)})}), "can meet"));
  std::vector<Words> nested;
  for (int depth = 0; depth < 1000; ++depth) nested = {repeat({}, 1, nested)};
  CHECK(says(refusal(nested), "nests"));
}

}  // namespace
}  // namespace keel

int main(int count, char** arguments) {
  using namespace keel;
  // Damage can remove an event, and racing streams are not what this looks for.
  set_thread_count(1);
  known_faults_are_named();
  const std::string original = sample();
  run_within_bounds(*Program::load(original, imports()));
  const long mutations = count > 1 ? std::atol(arguments[1]) : 5000;
  std::mt19937_64 random(count > 2 ? std::atol(arguments[2]) : 0);
  const std::jthread canceller([](std::stop_token stop) {
    for (; !stop.stop_requested(); cancel = 1) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  });
  long loaded = 0;
  for (long trial = 0; trial < mutations; ++trial) {
    error_of([&] {
      const auto program = Program::load(mutated(original, random), imports());
      ++loaded;
      run_within_bounds(*program);
    });
  }
  CHECK(loaded > 0 && loaded < mutations);
  std::printf("%ld damaged programs, of which %ld loaded\n", mutations, loaded);
}
