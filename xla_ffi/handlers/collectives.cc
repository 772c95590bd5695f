// The handlers of collectives. The last device of this process to arrive hands the work of all to a communicator.
//
// The attribute `groups` lists the devices of every group by their positions in the launch, one group after the other,
// and `sizes` how many each has. `sources` has, beside each entry of `groups`, the member that sends to it, or -1.
#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "xla_ffi/handlers/communicator.h"
#include "xla_ffi/handlers/courier.h"
#include "xla_ffi/runtime/executor.h"

namespace keel {
namespace {

int position_of(const Call& call) {
  const int device = device_of(call);
  const Roster* roster = binding_of(call).roster;
  return roster ? roster->positions[device] : device;
}

std::span<const int64_t> positions_in_group(const Call& call) {
  std::span<const int64_t> rest = call.array<int64_t>("groups");
  const int position = position_of(call);
  for (const size_t size : call.array<int64_t>("sizes")) {
    require_agreement(size <= rest.size());
    if (std::ranges::count(rest.first(size), position)) return rest.first(size);
    rest = rest.subspan(size);
  }
  throw Error(Code::kInvalidArgument, "A collective leaves a device out of its groups.");
}

std::span<const int64_t> senders_in_group(const Call& call, std::span<const int64_t> positions) {
  const std::span<const int64_t> groups = call.array<int64_t>("groups"), sources = call.array<int64_t>("sources");
  require_agreement(sources.size() == groups.size());
  const std::span senders = sources.subspan(positions.data() - groups.data(), positions.size());
  require_agreement(std::ranges::max(senders) < std::ssize(senders));
  return senders;
}

// Ranks the group's processes. Each is reached through its member with the lowest number, so two groups that could
// meet in any order never share a route.
Route find_route(const Roster& roster, std::span<const int64_t> positions, Group& group) {
  std::map<int, int> leaders;
  for (const int64_t position : positions) {
    int& leader = leaders.try_emplace(roster.processes[position], roster.ids[position]).first->second;
    leader = std::min(leader, roster.ids[position]);
  }
  const auto rank_of = [&](int process) -> int { return std::distance(leaders.begin(), leaders.find(process)); };
  int calls = 0;
  for (const int64_t position : positions) {
    group.members.push_back({rank_of(roster.processes[position]), roster.bindings[position] < 0 ? -1 : calls++});
  }
  group.rank = rank_of(roster.own_process);
  group.ranks = leaders.size();
  Route route = {{}, group.rank, roster.lane};
  for (const auto& [process, leader] : leaders) route.devices.push_back(leader);
  return route;
}

XLA_FFI_Error* meet(const Call& call, Collective collective) {
  const std::span<const int64_t> positions = positions_in_group(call);
  const Binding& binding = binding_of(call);
  std::span<const int64_t> devices = positions;
  std::vector<int64_t> own_devices;
  if (const Roster* roster = binding.roster) {
    for (const size_t position : positions) {
      require_agreement(position < roster->bindings.size());
      if (roster->bindings[position] >= 0) own_devices.push_back(roster->bindings[position]);
    }
    devices = own_devices;
  }
  if (!arrive(call, devices)) return parked();

  Group group;
  for (const int64_t device : devices) group.calls.push_back(peer_of(call, device));
  if (collective == &Communicator::permute) group.senders = senders_in_group(call, positions);
  if (devices.size() == positions.size()) {
    run_in_shared_memory(collective, group);
    dismiss(call, devices);
    return nullptr;
  }
  Courier& courier = Courier::of(find_route(*binding.roster, positions, group));
  auto work = [=, group = std::move(group), devices = std::move(own_devices), &courier] {
    run_between_processes(collective, group, courier);
    dismiss(call, devices);
  };
  courier.post({call, binding.stamp, std::move(work), call.defer()});
  return nullptr;
}

XLA_FFI_Error* all_reduce(const Call& call) { return meet(call, &Communicator::all_reduce); }
XLA_FFI_Error* reduce_scatter(const Call& call) { return meet(call, &Communicator::reduce_scatter); }
XLA_FFI_Error* all_gather(const Call& call) { return meet(call, &Communicator::all_gather); }
XLA_FFI_Error* all_to_all(const Call& call) { return meet(call, &Communicator::all_to_all); }
XLA_FFI_Error* permute(const Call& call) { return meet(call, &Communicator::permute); }

void device_index(const Call& call) {
  require_agreement(call.output(0).bytes() == sizeof(uint32_t));
  *call.output(0).as<uint32_t>() = position_of(call);
}

KEEL_HANDLER("keel_all_reduce", all_reduce);
KEEL_HANDLER("keel_reduce_scatter", reduce_scatter);
KEEL_HANDLER("keel_all_gather", all_gather);
KEEL_HANDLER("keel_all_to_all", all_to_all);
KEEL_HANDLER("keel_permute", permute);
KEEL_HANDLER("keel_device_index", device_index);

}  // namespace
}  // namespace keel
