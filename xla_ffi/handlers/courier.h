// Carries bytes between the processes of a job, on threads of its own, over a transport that the host provides.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "xla_ffi/runtime/allocator.h"
#include "xla_ffi/runtime/handler.h"

namespace keel {

struct Program;

// The devices of a launch, if some are in other processes.
struct Roster {
  // `ids` and `processes` are by position in the launch. Launches of different lanes may run in any order.
  Roster(const Program& program, std::vector<int> ids, std::vector<int> processes, int own_process, int lane = 0);
  // Numbers a launch. Processes that are in step give the same launch the same number.
  uint64_t next_stamp() const;

  std::vector<int> ids, processes;
  int own_process, lane;
  // The position of each binding, and the binding at each position or -1.
  std::vector<int> positions, bindings;
  // Whether the program has a collective between processes.
  bool crosses = false;
};

// One device in each of several processes, by rank. Whatever meets on the same route does so in the same order.
struct Route {
  auto operator<=>(const Route&) const = default;

  std::vector<int> devices;
  int rank, lane;
};

class Transport {
 public:
  virtual ~Transport() = default;
  // Every rank r sends the first `sizes[k]` bytes of its outbox k to rank r + k + 1, round the ring. Gives where those
  // from rank r - k - 1 lie, until the next call. All ranks must give the same sizes, of which some may be 0.
  virtual std::vector<const std::byte*> shift(std::span<const size_t> sizes) = 0;
  // For another thread, while `shift` waits. Throws if it would wait in vain.
  virtual void check() = 0;
};

using Connector = std::unique_ptr<Transport> (*)(const Route& route, std::span<const std::span<std::byte>> outboxes);
void set_connector(Connector connector);

// What crosses in one step of a collective. Every rank lists all of it, in the same order.
class Mail {
 public:
  Mail(int rank, int ranks) : rank_(rank), ranks_(ranks), totals_(ranks * ranks), outgoing_(ranks), incoming_(ranks) {}

  // `data` is read on rank `from`, written on rank `to`, and means nothing elsewhere.
  void add(int from, int to, std::byte* data, size_t bytes);
  void add_for_all(int from, std::byte* data, size_t bytes);

 private:
  friend class Courier;

  int rank_, ranks_;
  // Bytes, by sender and then receiver.
  std::vector<size_t> totals_;
  // Of each message, the most bytes that earlier rounds have carried.
  size_t sent_ = 0;
  // By the other rank.
  std::vector<std::deque<std::span<std::byte>>> outgoing_, incoming_;
};

// The thread of one route. It alone waits on the wire, so a launch that is cancelled need not.
class Courier {
 public:
  struct Errand {
    Call call;
    uint64_t stamp;
    // Runs on the courier's thread. It must own all that it touches, but for the memory of the launch.
    std::function<void()> work;
    Completion complete;
  };

  // Couriers last as long as the process.
  static Courier& of(const Route& route);
  explicit Courier(const Route& route);

  void post(Errand errand);
  // For an errand's work. Packs the mail, and returns once this rank's has arrived.
  void deliver(Mail& mail);
  // One round of that, which carries up to `room()` bytes from each rank to each other. It writes nothing where the
  // mail says, but gives what has come from each rank. That lies there until the next round.
  std::vector<std::span<const std::byte>> exchange(Mail& mail);
  size_t room() const { return outboxes_[0].size() - kAlignment; }

 private:
  friend class Couriers;

  void run();
  std::vector<const std::byte*> shift(std::span<const size_t> sizes);
  // Called at every tick of the supervisor. Gives up a wait on the wire that nobody wants, or that cannot end.
  void supervise();
  // Fails every errand, now and later, since the ranks are no longer in step.
  void break_off(std::unique_lock<std::mutex>& lock, const Error& reason);

  const Route route_;
  Block memory_;
  std::vector<std::span<std::byte>> outboxes_;
  std::unique_ptr<Transport> transport_;
  uint64_t stamp_ = 0;

  std::mutex mutex_;
  std::condition_variable posted_;
  // The first may be under way.
  std::deque<Errand> errands_;
  std::optional<Error> broken_;
  // Only while it is on the wire does the thread leave the launch's memory alone.
  bool is_on_wire_ = false;
  uint64_t shifts_ = 0;
  int ticks_waited_ = 0, ticks_cancelled_ = 0;
};

}  // namespace keel
