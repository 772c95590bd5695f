#include "xla_ffi/runtime/thread_pool.h"

#include <algorithm>
#include <latch>
#include <thread>
#include <vector>

#include "xla_ffi/runtime/system.h"
#include "xla_ffi/runtime/tuning.h"
#include "xla_ffi/tests/testing.h"

namespace keel {
namespace {

void cover(int64_t chunks, int64_t grain) {
  std::vector<int> visits(chunks);
  parallel_for(chunks, grain, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk) ++visits[chunk];
  });
  CHECK(std::ranges::count(visits, 1) == chunks);
}

void every_chunk_runs_once_from_many_callers() {
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 40; ++caller) {
    callers.emplace_back([] {
      for (int64_t chunks = 0; chunks < 100; ++chunks) cover(chunks, chunks % 7);
    });
  }
}

void loops_nest() {
  parallel_for(20, 1, [](int64_t, int64_t) { cover(50, 1); });
}

void chunks_may_number_more_than_four_billion() {
  constexpr int64_t kChunks = (int64_t{1} << 40) + 12345;
  std::atomic<int64_t> total = 0;
  parallel_for(kChunks, 1, [&](int64_t begin, int64_t end) { total += end - begin; });
  CHECK(total == kChunks);
}

void sleeping_workers_wake_and_all_take_part() {
  for (int round = 0; round < 5; ++round) {
    std::this_thread::sleep_for(3 * tuning::kSpinTime);
    std::latch all(thread_count());
    parallel_for(thread_count(), 1, [&](int64_t, int64_t) { all.arrive_and_wait(); });
  }
}

void threads_that_become_free_join_a_job_of_few_long_chunks() {
  std::latch busy(thread_count() - 1), released(1);
  TaskGroup group;
  auto occupy = [&] {
    busy.count_down();
    released.wait();
  };
  for (int i = 1; i < thread_count(); ++i) {
    group.post([](void* data) { (*static_cast<decltype(occupy)*>(data))(); }, &occupy);
  }
  busy.wait();
  // One call for all the chunks would leave nothing for the others.
  std::atomic<int64_t> total = 0, long_calls = 0;
  parallel_for(16, 1, [&](int64_t begin, int64_t end) {
    if (begin == 0) {
      std::this_thread::sleep_for(2 * tuning::kShortPartTime);
      released.count_down();
    }
    total += end - begin;
    if (end - begin > 8) ++long_calls;
  });
  group.wait();
  CHECK(total == 16 && long_calls == 0);
}

void a_thread_that_was_kept_away_gets_its_cores_back() {
  std::atomic<int> thread = 0, during = 0, after = 0;
  std::latch is_away(1), is_back(1);
  std::jthread other([&] {
    thread = current_thread();
    is_away.wait();
    during = allowed_cores();
    is_back.wait();
    after = allowed_cores();
  });
  while (!thread) std::this_thread::yield();
  {
    const KeptAway away(thread);
    is_away.count_down();
    while (!during) std::this_thread::yield();
  }
  is_back.count_down();
  other.join();
  CHECK(during == std::max(allowed_cores() - 1, 1) && after == allowed_cores());
}

void an_exception_reaches_the_caller() {
  const auto body = [](int64_t, int64_t end) {
    if (end == 1000) throw Error(Code::kInternal, "the last chunk");
  };
  CHECK(says(error_of([&] { parallel_for(1000, 1, body); }), "the last chunk"));
  cover(1000, 1);
}

// As LAPACK's handlers do, from streams that already occupy every worker.
void a_task_may_block_on_work_that_it_schedules() {
  TaskGroup group;
  const auto stream = [](void*) {
    std::atomic<int> left = 8;
    for (int i = 0; i < 8; ++i) run_soon([](void* data) { --*static_cast<std::atomic<int>*>(data); }, &left);
    while (left) std::this_thread::yield();
  };
  for (int i = 0; i < 200; ++i) group.post(stream, nullptr);
  group.wait();
  CHECK(group.done());
}

}  // namespace
}  // namespace keel

int main() {
  using namespace keel;
  set_thread_count(12, true);
  every_chunk_runs_once_from_many_callers();
  loops_nest();
  chunks_may_number_more_than_four_billion();
  sleeping_workers_wake_and_all_take_part();
  threads_that_become_free_join_a_job_of_few_long_chunks();
  a_thread_that_was_kept_away_gets_its_cores_back();
  an_exception_reaches_the_caller();
  a_task_may_block_on_work_that_it_schedules();
}
