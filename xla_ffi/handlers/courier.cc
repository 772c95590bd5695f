#include "xla_ffi/handlers/courier.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <thread>
#include <utility>

#include "xla_ffi/runtime/program.h"
#include "xla_ffi/runtime/system.h"

namespace keel {
namespace {

using namespace std::chrono_literals;

// More goes in several rounds, which keeps the outboxes in cache. A round costs about as much as 200 KiB do.
constexpr size_t kRoundBytes = 4 << 20, kLeastOutboxBytes = 256 << 10;
constexpr size_t kLeastMessageBytes = 1 << 10, kMostDoubledBytes = 64 << 10;
constexpr auto kTick = 100ms;
// A cancelled launch's round may yet end, and leave the route usable. Asking after the other processes is a request
// to the job's coordinator.
constexpr int kTicksToGiveUp = 3, kTicksPerCheck = 10;

Connector connector = nullptr;

// It leads each message, so that processes which are out of step fail instead of mixing up their data.
struct Label {
  bool operator==(const Label&) const = default;

  uint64_t stamp, bytes;
};

// The transport prepares itself for each size, so there are few. The label comes on top, since many arrays fit exactly.
size_t message_size(size_t bytes) {
  const size_t doubled = std::bit_ceil(std::max(bytes, kLeastMessageBytes)), step = doubled / 32;
  return sizeof(Label) + (doubled <= kMostDoubledBytes ? doubled : (bytes + step - 1) / step * step);
}

// Calls `visit(data, bytes, offset)` for up to `room` bytes from the front, drops those, and gives their number.
template <typename Visit>
size_t consume(std::deque<std::span<std::byte>>& spans, size_t room, const Visit& visit) {
  size_t used = 0;
  while (used < room && !spans.empty()) {
    const size_t bytes = std::min(room - used, spans.front().size());
    visit(spans.front().data(), bytes, used);
    used += bytes;
    if ((spans.front() = spans.front().subspan(bytes)).empty()) spans.pop_front();
  }
  return used;
}

bool crosses_processes(const CallTask& call) {
  if (!call.attributes) return false;
  const XLA_FFI_Attrs& attributes = call.attributes->view();
  return std::ranges::any_of(std::span(attributes.names, attributes.size), [](const XLA_FFI_ByteSpan* name) {
    return std::string_view(name->ptr, name->len) == "crosses_processes";
  });
}

void start_or_throw(const char* name, void (*function)(void*), void* data) {
  if (start_thread(name, function, data)) return;
  throw Error(Code::kResourceExhausted, "The system has no thread for a collective between processes.");
}

}  // namespace

class Couriers {
 public:
  Courier& of(const Route& route) {
    const std::lock_guard lock(mutex_);
    if (const auto found = couriers_.find(route); found != couriers_.end()) return *found->second;
    if (!is_supervised_) start_or_throw("keel-supervisor", [](void* all) { static_cast<Couriers*>(all)->run(); }, this);
    is_supervised_ = true;
    auto courier = std::make_unique<Courier>(route);
    start_or_throw("keel-courier", [](void* one) { static_cast<Courier*>(one)->run(); }, courier.get());
    return *(couriers_[route] = std::move(courier));
  }

  uint64_t count_launch(uint64_t roster) {
    const std::lock_guard lock(mutex_);
    return launches_[roster]++;
  }

 private:
  void run() {
    for (;;) {
      std::this_thread::sleep_for(kTick);
      std::unique_lock lock(mutex_);
      // An insertion leaves the iterator valid.
      for (const auto& [route, courier] : couriers_) {
        lock.unlock();
        courier->supervise();
        lock.lock();
      }
    }
  }

  std::mutex mutex_;
  std::map<Route, std::unique_ptr<Courier>> couriers_;
  std::map<uint64_t, uint64_t> launches_;
  bool is_supervised_ = false;
};

Roster::Roster(const Program& program, std::vector<int> all_ids, std::vector<int> owners, int own_process, int lane)
    : ids(std::move(all_ids)), processes(std::move(owners)), own_process(own_process), lane(lane) {
  for (int position = 0; position < std::ssize(processes); ++position) {
    bindings.push_back(processes[position] == own_process ? std::ssize(positions) : -1);
    if (bindings.back() >= 0) positions.push_back(position);
  }
  crosses = std::ranges::any_of(program.calls, crosses_processes);
}

uint64_t Roster::next_stamp() const {
  if (!crosses) return 0;
  uint64_t hash = lane;
  for (const int id : ids) hash = (hash + id + 1) * 0x9e3779b97f4a7c15;
  return hash + per_process<Couriers>().count_launch(hash);
}

void set_connector(Connector function) { connector = function; }

void Mail::add(int from, int to, std::byte* data, size_t bytes) {
  totals_[from * ranks_ + to] += bytes;
  if (from == rank_) outgoing_[to].emplace_back(data, bytes);
  if (to == rank_) incoming_[from].emplace_back(data, bytes);
}

void Mail::add_for_all(int from, std::byte* data, size_t bytes) {
  for (int to = 0; to < ranks_; ++to) {
    if (to != from) add(from, to, data, bytes);
  }
}

Courier& Courier::of(const Route& route) { return per_process<Couriers>().of(route); }

Courier::Courier(const Route& route) : route_(route) {
  if (!connector) throw Error(Code::kFailedPrecondition, "This process has no transport to others.");
  const size_t others = route.devices.size() - 1;
  const size_t bytes = std::max(std::bit_floor(kRoundBytes / others), kLeastOutboxBytes) + kAlignment;
  memory_ = Allocator::shared().allocate(bytes * others);
  for (size_t index = 0; index < others; ++index) outboxes_.emplace_back(memory_.data() + index * bytes, bytes);
}

void Courier::post(Errand errand) {
  std::unique_lock lock(mutex_);
  errands_.push_back(std::move(errand));
  if (broken_) return break_off(lock, *broken_);
  lock.unlock();
  posted_.notify_one();
}

void Courier::run() {
  const FloatMode mode(FloatMode::kFlush);
  for (;;) {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [&] { return !errands_.empty(); });
    const std::function<void()> work = std::move(errands_.front().work);
    stamp_ = errands_.front().stamp;
    lock.unlock();
    try {
      if (!transport_) transport_ = connector(route_, outboxes_);
      work();
    } catch (const std::exception&) {
      const Error error = current_error();
      lock.lock();
      return break_off(lock, error);
    }
    lock.lock();
    const Completion complete = std::move(errands_.front().complete);
    errands_.pop_front();
    lock.unlock();
    complete(std::nullopt);
  }
}

void Courier::deliver(Mail& mail) {
  while (mail.sent_ < std::ranges::max(mail.totals_)) {
    const std::vector<std::span<const std::byte>> arrived = exchange(mail);
    for (size_t from = 0; from < arrived.size(); ++from) {
      consume(mail.incoming_[from], arrived[from].size(), [&](std::byte* data, size_t bytes, size_t offset) {
        std::memcpy(data, arrived[from].data() + offset, bytes);
      });
    }
  }
}

std::vector<std::span<const std::byte>> Courier::exchange(Mail& mail) {
  const int rank = route_.rank, ranks = route_.devices.size(), others = ranks - 1;
  const auto ahead = [&](int from, int index) { return (from + index + 1) % ranks; };
  const auto total = [&](int from, int to) { return mail.totals_[from * ranks + to]; };
  std::vector<size_t> sizes(others);
  for (int index = 0; index < others; ++index) {
    // A shift is as long as its longest message.
    size_t longest = 0;
    for (int from = 0; from < ranks; ++from) longest = std::max(longest, total(from, ahead(from, index)));
    if (longest <= mail.sent_) continue;
    sizes[index] = message_size(std::min(longest - mail.sent_, room()));
    const int to = ahead(rank, index);
    const Label label = {stamp_, total(rank, to)};
    const std::span body = outboxes_[index].first(sizes[index]).subspan(sizeof label);
    std::memcpy(outboxes_[index].data(), &label, sizeof label);
    const size_t used = consume(mail.outgoing_[to], body.size(), [&](std::byte* data, size_t bytes, size_t offset) {
      std::memcpy(body.data() + offset, data, bytes);
    });
    std::ranges::fill(body.subspan(used), std::byte{0});
  }
  mail.sent_ += room();
  const std::vector<const std::byte*> inboxes = shift(sizes);
  std::vector<std::span<const std::byte>> arrived(ranks);
  for (int index = 0; index < others; ++index) {
    if (!sizes[index]) continue;
    const int from = (rank + others - index) % ranks;
    Label label;
    std::memcpy(&label, inboxes[index], sizeof label);
    if (label != Label{stamp_, total(from, rank)}) {
      throw Error(Code::kFailedPrecondition,
                  "The process of device " + std::to_string(route_.devices[from]) +
                      " is in another collective than this one. All processes must call the same functions on "
                      "their shared devices, in the same order.");
    }
    arrived[from] = std::span(inboxes[index], sizes[index]).subspan(sizeof label);
  }
  return arrived;
}

std::vector<const std::byte*> Courier::shift(std::span<const size_t> sizes) {
  std::unique_lock lock(mutex_);
  is_on_wire_ = true;
  ticks_waited_ = 0;
  ++shifts_;
  lock.unlock();
  const std::vector<const std::byte*> inboxes = transport_->shift(sizes);
  lock.lock();
  is_on_wire_ = false;
  if (broken_) throw *broken_;
  return inboxes;
}

void Courier::supervise() {
  std::unique_lock lock(mutex_);
  if (broken_ || errands_.empty() || !errands_.front().call.cancelled()) {
    ticks_cancelled_ = 0;
  } else if (++ticks_cancelled_ >= kTicksToGiveUp && is_on_wire_) {
    return break_off(lock, Error(Code::kFailedPrecondition,
                                 "A launch was given up in a collective, so this process is out of step with the "
                                 "others. Start the job again."));
  }
  if (broken_ || !is_on_wire_ || ++ticks_waited_ % kTicksPerCheck) return;
  const uint64_t shift = shifts_;
  lock.unlock();
  try {
    transport_->check();
  } catch (const std::exception&) {
    const Error error = current_error();
    lock.lock();
    if (is_on_wire_ && shifts_ == shift) break_off(lock, error);
  }
}

void Courier::break_off(std::unique_lock<std::mutex>& lock, const Error& reason) {
  // The cause would keep a Python traceback alive.
  if (!broken_) broken_.emplace(reason.code, reason.what());
  const std::deque<Errand> failed = std::exchange(errands_, {});
  lock.unlock();
  for (const Errand& errand : failed) errand.complete(broken_);
}

}  // namespace keel
