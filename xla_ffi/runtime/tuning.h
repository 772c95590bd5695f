// The runtime's tuning constants, each with its reason.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace keel::tuning {

using namespace std::chrono_literals;

// Waking a thread costs 30 to 50 us, and Python takes up to about this long between two launches of a training loop.
inline constexpr auto kSpinTime = 400us;
// A spinning thread yields this often, in case the thread that it waits for shares its core.
inline constexpr int kSpinsPerYield = 128;

// job.h. The most threads that share one kernel.
inline constexpr int kMostShares = 256;
// A claim takes this part of what is left of a share, so that a core of a third of the speed is not the last to end.
inline constexpr uint32_t kClaimDivisor = 3;
// A guest leaves after finding this many shares in a row empty. If all looked at all, that would grow with the square.
inline constexpr int kThiefPatience = 8;
// A job of up to this many grains, whose first eighth takes less than this, is over before it would pay to look again
// for a thread that has become free.
inline constexpr int64_t kShortJobGrains = 256;
inline constexpr auto kShortPartTime = 20us;

// crowding.h. A thread that has waited for a core during this part of a window, a few time slices, shares its core.
inline constexpr auto kCrowdingWindow = 8ms;
inline constexpr double kCrowdedShare = 0.3;
// Trying more threads in vain costs about a window, which should be a few percent.
inline constexpr auto kLongestHold = 256ms;

// pacer.h. A kernel that takes longer than this is always worth sharing.
inline constexpr double kSmallKernelSeconds = 50e-6;
// After a change of mode, workers wake and caches fill. Then a window of at least this time and count is measured.
inline constexpr auto kPaceWarmUp = 150us, kPaceWindow = 300us;
inline constexpr int kPaceLaps = 4;
// Trials of the worse mode cost about this share of the time, and a smaller gain changes nothing.
inline constexpr double kTrialShare = 0.015;

// Handing a launch to another thread and waking the caller afterwards costs about 100 us: 1% of this.
inline constexpr double kInlineSeconds = 10e-3;
// A program with an unbounded loop is always queued. If it last took less than this, both threads spin instead of
// sleeping.
inline constexpr auto kBriefTime = 100us;
// A launch that is estimated to take less cannot last until Ctrl-C would cancel it, so it does not watch for that.
inline constexpr double kUnwatchedSeconds = 100e-6;
// A launch may finish for this long after Ctrl-C, so that a training loop keeps its donated state.
inline constexpr auto kInterruptGrace = 500ms;
// Ctrl-C during a donating call reaches Python this long after it, by when the results have been stored.
inline constexpr auto kInterruptDelay = 2ms;
// Python may run this many launches ahead.
inline constexpr size_t kQueueDepth = 32;

// Blocks from this size on are mapped directly, so that freeing one does give its pages back.
inline constexpr size_t kMappedBytes = 128 << 10;
inline constexpr size_t kHugePageBytes = 2 << 20;
// Mapped blocks start at different offsets from a page boundary, or the streams of one loop fight over cache sets.
inline constexpr size_t kColours = 15, kColourBytes = 17 * 64;
// Faulting a block in costs more than most kernels that fill it. A freed one is kept for one to two of these periods,
// and while all blocks together exceed the most that were in use at once by less than a half, plus this much.
inline constexpr auto kCachePeriod = 1500ms;
inline constexpr size_t kCacheSlackBytes = 32 << 20;
// Each thread keeps scratch up to this size for good.
inline constexpr size_t kKeptScratchBytes = 4 << 20;

// packed_copies.h. Copies take at most one part in this many of the usable memory, and none is made while more than one
// part in so many is in use.
inline constexpr size_t kPackedPart = 4, kPackingPart = 2;
// An array that one launch reads this often is a loop's invariant, and repays its copy in that launch.
inline constexpr int kSightsInOneLaunch = 4;

// One core copies this in about 10 us, which is worth sharing.
inline constexpr size_t kCopyGrainBytes = 128 << 10;

}  // namespace keel::tuning
