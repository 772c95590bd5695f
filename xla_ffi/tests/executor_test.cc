#include <algorithm>
#include <mutex>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include "xla_ffi/runtime/interrupt.h"
#include "xla_ffi/runtime/thread_pool.h"
#include "xla_ffi/tests/programs.h"
#include "xla_ffi/tests/testing.h"

namespace keel {
namespace {

// No two orders of these give one result.
uint64_t mixed(uint64_t x, uint64_t y) { return (x * 0x9e3779b97f4a7c15 >> 7) + y * 3 + 1; }

void mix_kernel(uint64_t** buffers, const int64_t*, int64_t begin, int64_t, void*, const CancelFlag*) {
  if (begin == 0) *buffers[2] = mixed(*buffers[0], *buffers[1]);
}

void mix(const Call& call) {
  *call.output(0).as<uint64_t>() = mixed(*call.input(0).as<uint64_t>(), *call.input(1).as<uint64_t>());
}

std::mutex helpers_mutex;
std::vector<std::jthread> helpers;

void mix_later(const Call& call) {
  const Completion done = call.defer();
  const std::lock_guard lock(helpers_mutex);
  helpers.emplace_back([=] {
    mix(call);
    done(std::nullopt);
  });
}

void mix_on_caller(const Call& call) {
  CHECK(*static_cast<std::thread::id*>(closure_of(call)) == std::this_thread::get_id());
  mix(call);
}

void fail(const Call&) { throw Error(Code::kInvalidArgument, "no good"); }
void fail_later(const Call& call) { call.defer()(Error(Code::kInvalidArgument, "no good")); }

void count_down(const Call& call) {
  uint64_t& counter = *call.output(0).as<uint64_t>();
  *call.output(1).as<uint64_t>() = counter > 0;
  counter -= counter > 0;
}

enum { kMix, kMixLater, kMixOnCaller, kFail, kFailLater, kCountDown, kAllReduce, kPermute, kDeviceIndex };

Imports imports() {
  static std::thread::id main = std::this_thread::get_id();
  return {{reinterpret_cast<uintptr_t>(mix_kernel)},
          {{as_handler<mix>},
           {as_handler<mix_later>},
           {as_handler<mix_on_caller>, &main},
           {as_handler<fail>},
           {as_handler<fail_later>},
           {as_handler<count_down>},
           {find_handler("keel_all_reduce")},
           {find_handler("keel_permute")},
           {find_handler("keel_device_index")}},
          [](uint32_t site) { return "site " + std::to_string(site); }};
}

Cells numbered(uint64_t first = 0) {
  Cells cells(kCells);
  std::iota(cells.begin(), cells.end(), first);
  return cells;
}

// The same random tasks for any number of streams, with an event wherever two touch a cell that one of them writes.
class RandomProgram {
 public:
  RandomProgram(int seed, int streams, bool is_shared) : tasks_(seed), streams_(streams), is_shared_(is_shared) {}

  std::vector<Words> whole() {
    std::vector<Words> tasks;
    for (int64_t index = 0; index < kCells; ++index) tasks.push_back(copy({}, index, kCells + index));
    Touched touched;
    tasks.push_back(repeat({}, 2, list(0, touched)));
    for (int64_t index = 0; index < kCells; ++index) {
      tasks.push_back(call({}, kMix, {cell(index), cell(kCells + index)}, {cell(index)}));
    }
    return tasks;
  }

 private:
  struct Touched {
    std::set<int64_t> read, written;
  };

  static bool overlap(const std::set<int64_t>& left, const std::set<int64_t>& right) {
    return std::ranges::any_of(left, [&](int64_t index) { return right.contains(index); });
  }

  std::vector<Words> list(int depth, Touched& all) {
    std::vector<Words> tasks;
    std::vector<Touched> history;
    for (int left = tasks_() % (depth ? 6 : 30); left > 0; --left) {
      const int64_t x = tasks_() % (2 * kCells), y = tasks_() % (2 * kCells), z = tasks_() % (2 * kCells);
      const int kind = tasks_() % (depth < 2 ? 16 : 14);
      Touched own{{x, y}, {z}};
      std::vector<std::vector<Words>> inner;
      if (kind >= 14) inner = {list(depth + 1, own), list(depth + 1, own)};
      Place place{static_cast<int64_t>(places_() % streams_)};
      for (size_t earlier = 0; earlier < history.size(); ++earlier) {
        const auto& [read, written] = history[earlier];
        if (overlap(written, own.read) || overlap(written, own.written) || overlap(read, own.written)) {
          place.waits.push_back(earlier);
        }
      }
      const int handler = kind == 0 ? kMixLater : kind == 1 && !is_shared_ ? kMixOnCaller : kMix;
      tasks.push_back(kind < 8     ? call(place, handler, {cell(x), cell(y)}, {cell(z)})
                      : kind < 12  ? launch(place, {cell(x), cell(y)}, {cell(z)}, kind - 7, {})
                      : kind < 14  ? copy(place, x, z)
                      : kind == 14 ? repeat(place, x % 4, inner[0])
                                   : branch(place, x, {sequence(inner[0]), sequence(inner[1])}));
      all.read.insert(own.read.begin(), own.read.end());
      all.written.insert(own.written.begin(), own.written.end());
      history.push_back(own);
    }
    return tasks;
  }

  std::mt19937 tasks_, places_;
  int streams_;
  bool is_shared_;
};

void random_streams_give_the_serial_result() {
  for (int seed = 0; seed < 150; ++seed) {
    const auto expected = run(*load(RandomProgram(seed, 1, false).whole(), imports()), {numbered()});
    const auto program = load(RandomProgram(seed, 2 + seed % 5, false).whole(), imports());
    for (int again = 0; again < 3; ++again) CHECK(run(*program, {numbered()}) == expected);
    const std::lock_guard lock(helpers_mutex);
    helpers.clear();
  }
}

void concurrent_launches_share_nothing() {
  const auto serial = load(RandomProgram(3, 1, true).whole(), imports());
  const auto program = load(RandomProgram(3, 3, true).whole(), imports());
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 6; ++caller) {
    callers.emplace_back([&, caller] {
      const auto expected = run(*serial, {numbered(caller)});
      for (int again = 0; again < 20; ++again) CHECK(run(*program, {numbered(caller)}) == expected);
    });
  }
}

void loops_and_branches_follow_their_operands() {
  const Words step = call({}, kMix, {cell(0), cell(0)}, {cell(0)});
  const Words test = call({}, kCountDown, {}, {cell(5), cell(kCells)});
  uint64_t expected = 0;
  for (int trip = 0; trip < 5; ++trip) expected = mixed(expected, expected);
  CHECK(run(*load({loop({}, kCells, {test}, {step})}, imports()), {numbered()})[0][0] == expected);
  CHECK(run(*load({repeat({}, 5, {step}), repeat({}, 0, {step})}, imports()), {numbered()})[0][0] == expected);

  const auto program =
      load({branch({}, 0, {sequence({copy({}, 7, 1)}), sequence({}), sequence({copy({}, 9, 1)})})}, imports());
  for (const auto& [index, result] : {std::pair{0, 7u}, {1, 1u}, {2, 9u}, {3, 9u}, {-1, 9u}}) {
    Cells cells = numbered();
    cells[0] = index;
    CHECK(run(*program, {cells})[0][1] == result);
  }
}

void a_failure_names_its_task_and_stops_other_streams() {
  for (const int64_t handler : {kFail, kFailLater}) {
    const Words endless = repeat({1}, INT64_MAX - 1, {});
    const auto program = load({copy({0, {}, 11}, 0, 1), endless, call({0, {}, 12}, handler, {}, {})}, imports());
    for (int again = 0; again < 2; ++again) {
      const auto error = error_of([&] { run(*program, {numbered()}); });
      CHECK(says(error, "site 12 (task 1) failed: no good") && says(error, "before it ran site 11"));
      CHECK(error->code == Code::kInvalidArgument);
    }
  }
}

void an_interrupt_cancels_only_what_was_submitted_before_it() {
  const auto endless = load({repeat({}, INT64_MAX - 1, {})}, imports());
  Watch before(*endless);
  interrupt();
  Watch after(*endless);
  const CancelFlag& spared = after.start();
  CHECK(error_of([&] { run(*endless, {numbered()}, std::move(before.start())); })->code == Code::kCancelled);
  CHECK(spared == 0);
}

void more_devices_than_threads_meet_in_collectives() {
  constexpr int64_t kDevices = 8, kTrips = 20;
  const Words groups = array_attribute("groups", {0, 2, 4, 6, 7, 5, 3, 1}), sizes = array_attribute("sizes", {4, 4});
  const Words sources = array_attribute("sources", {3, 0, 1, 2, -1, 0, 0, 0});
  const Words sum = call({1}, kAllReduce, {cell(0), cell(1)}, {cell(0), cell(2)}, {groups, sizes});
  const Words send = call({0}, kPermute, {cell(3)}, {cell(4)}, {groups, sizes, sources});
  const auto program = load({repeat({}, kTrips, {send, sum})}, imports());
  std::vector<Cells> devices;
  for (int device = 0; device < kDevices; ++device) devices.push_back(numbered(100 * device));
  devices = run(*program, devices);
  for (uint64_t device = 0; device < kDevices; ++device) {
    const uint64_t total = device % 2 ? 1600 : 1200;
    CHECK(devices[device][0] == total << 2 * (kTrips - 1) && devices[device][2] == total + 4);
    CHECK(devices[device][4] == (device == 7 ? 0 : device % 2 ? 703 : (device + 6) % 8 * 100 + 3));
  }

  const Words index = call({}, kDeviceIndex, {}, {cell(5, XLA_FFI_DataType_U32)});
  for (const bool fails : {false, true}) {
    const Words first = fails ? sequence({call({}, kFail, {}, {})}) : sequence({});
    const auto uneven = load({index, branch({}, 5, {first, sequence({sum})})}, imports());
    CHECK(says(error_of([&] { run(*uneven, devices); }), fails ? "no good" : "never reach"));
  }
}

volatile float tiny = 1e-40f;
void probe(const Call& call) { *call.output(0).as<uint64_t>() = tiny * 2 != 0; }

void denormals_are_flushed_only_inside_a_launch() {
  const Imports only_probe{.handlers = {{as_handler<probe>}}};
  CHECK(run(*load({call({}, 0, {}, {cell(1)})}, only_probe), {numbered()})[0][1] == 0);
  CHECK(tiny * 2 != 0);
}

}  // namespace
}  // namespace keel

int main() {
  using namespace keel;
  set_thread_count(3, true);
  random_streams_give_the_serial_result();
  concurrent_launches_share_nothing();
  loops_and_branches_follow_their_operands();
  a_failure_names_its_task_and_stops_other_streams();
  an_interrupt_cancels_only_what_was_submitted_before_it();
  more_devices_than_threads_meet_in_collectives();
  denormals_are_flushed_only_inside_a_launch();
}
