#include <algorithm>
#include <thread>

#include "xla_ffi/runtime/thread_pool.h"
#include "xla_ffi/tests/programs.h"
#include "xla_ffi/tests/testing.h"

namespace keel {
namespace {

enum { kSquare, kSquareLater, kHost, kGather, kAdd };

const Words kNumber = own_cell(0, XLA_FFI_DataType_S32);
const std::thread::id kMain = std::this_thread::get_id();
std::vector<int32_t> seen_by_host;
int32_t first_to_fail = INT32_MAX;

void square(const Call& call) {
  const uint64_t number = *call.input(0).as<int32_t>();
  parallel_for(8, 1, [](int64_t, int64_t) { std::this_thread::yield(); });
  *call.output(0).as<uint64_t>() = number * number;
}

void square_later(const Call& call) {
  std::thread([call, complete = call.defer()] {
    square(call);
    complete(std::nullopt);
  }).detach();
}

void host(const Call& call) {
  CHECK(std::this_thread::get_id() == kMain);
  const int32_t number = seen_by_host.emplace_back(*call.input(0).as<int32_t>());
  if (number >= first_to_fail) throw Error(Code::kInternal, "block " + std::to_string(number) + " is bad");
  *call.output(0).as<uint64_t>() = 100 + number;
}

void add(const Call& call) {
  for (uint64_t term : std::span(call.input(0).as<uint64_t>(), call.input(0).size())) {
    *call.output(0).as<uint64_t>() += term;
  }
}

Cells run_region(int64_t count, int64_t workers, bool is_lockstep, std::vector<Words> body) {
  const Imports imports{{},
                        {{as_handler<square>},
                         {as_handler<square_later>},
                         {as_handler<host>, &seen_by_host},
                         {find_handler("keel_gather_blocks")},
                         {as_handler<add>}}};
  seen_by_host.clear();
  Cells cells = run(*load({parallel({}, count, workers, is_lockstep, body)}, imports), {Cells(kCells)})[0];
  cells.resize(count);
  return cells;
}

void every_block_runs_and_delivers() {
  for (int handler : {kSquare, kSquareLater}) {
    const Cells cells = run_region(kCells, 4, false, {call({}, handler, {kNumber}, {own_cell(1)})});
    for (uint64_t block = 0; block < kCells; ++block) CHECK(cells[block] == block * block);
  }
}

void the_caller_calls_the_host_in_the_order_of_the_blocks() {
  const std::vector<Words> body = {call({}, kSquare, {kNumber}, {own_cell(2)}),
                                   call({}, kHost, {kNumber}, {own_cell(1)})};
  CHECK(run_region(9, 4, false, body).back() == 108);
  CHECK(seen_by_host.size() == 9 && std::ranges::is_sorted(seen_by_host));
  first_to_fail = 5;
  CHECK(says(error_of([&] { run_region(9, 4, false, body); }), "block 5 is bad"));
  CHECK(seen_by_host.size() == 6);
  first_to_fail = INT32_MAX;
}

void blocks_in_lockstep_share_one_call_of_the_host() {
  CHECK(run_region(3, 3, true, {repeat({}, 2, {call({}, kHost, {kNumber}, {own_cell(1)})})}) == Cells(3, 100));
  CHECK(seen_by_host.size() == 2);
}

void blocks_in_lockstep_see_each_others_parts() {
  const Words all = {4, 0, 16, XLA_FFI_DataType_U64, 1, 2};
  const Words round = repeat({}, 3, {call({}, kGather, {own_cell(1)}, {all}), call({}, kAdd, {all}, {own_cell(1)})});
  CHECK(run_region(2, 2, true, {call({}, kSquare, {kNumber}, {own_cell(1)}), round}) == Cells({13, 14}));
}

}  // namespace
}  // namespace keel

int main() {
  using namespace keel;
  set_thread_count(4, true);
  for (int round = 0; round < 20; ++round) {
    every_block_runs_and_delivers();
    the_caller_calls_the_host_in_the_order_of_the_blocks();
    blocks_in_lockstep_share_one_call_of_the_host();
    blocks_in_lockstep_see_each_others_parts();
  }
}
