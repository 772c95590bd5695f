// Collectives between the devices of one launch. They share memory, so the last device to arrive does the work of all,
// on the whole thread pool, straight from each device's operands into each device's results.
//
// The attribute `groups` lists the devices of every group, one group after the other, and `sizes` how many each has.
#include <algorithm>
#include <cstring>
#include <vector>

#include "xla_ffi/runtime/allocator.h"
#include "xla_ffi/runtime/executor.h"
#include "xla_ffi/runtime/handler.h"
#include "xla_ffi/runtime/thread_pool.h"
#include "xla_ffi/runtime/tuning.h"

namespace keel {
namespace {

// A piece is summed in the first-level cache.
constexpr size_t kPieceBytes = 8 << 10;

void require(bool condition) {
  if (!condition) throw Error(Code::kInvalidArgument, "The operands and attributes of a collective do not agree.");
}

std::span<const int64_t> group_of(const Call& call) {
  std::span<const int64_t> rest = call.array<int64_t>("groups");
  for (const size_t size : call.array<int64_t>("sizes")) {
    require(size <= rest.size());
    if (std::ranges::count(rest.first(size), device_of(call))) return rest.first(size);
    rest = rest.subspan(size);
  }
  throw Error(Code::kInvalidArgument, "A collective leaves a device out of its groups.");
}

// `work` gets the call of each device of the group, in the group's order.
template <void (*work)(std::span<const Call> members)>
XLA_FFI_Error* collective(const Call& call) {
  const std::span<const int64_t> group = group_of(call);
  if (!arrive(call, group)) return parked();
  std::vector<Call> members;
  for (int64_t device : group) members.push_back(peer_of(call, device));
  work(members);
  dismiss(call, group);
  return nullptr;
}

// Whole vectors, so that the sum is vectorised at any optimisation level.
template <typename T>
void add(std::byte* sum, const std::byte* left, const std::byte* right, size_t bytes) {
  const auto add_from = [&]<typename Unit>(size_t at) {
    for (Unit x, y; at + sizeof(Unit) <= bytes; at += sizeof(Unit)) {
      std::memcpy(&x, left + at, sizeof x);
      std::memcpy(&y, right + at, sizeof y);
      x += y;
      std::memcpy(sum + at, &x, sizeof x);
    }
    return at;
  };
  typedef T Vector __attribute__((vector_size(16)));
  add_from.template operator()<T>(add_from.template operator()<Vector>(0));
}

auto adder(XLA_FFI_DataType dtype) {
  switch (dtype) {
    case XLA_FFI_DataType_F32:
    case XLA_FFI_DataType_C64:
      return add<float>;
    case XLA_FFI_DataType_F64:
    case XLA_FFI_DataType_C128:
      return add<double>;
    case XLA_FFI_DataType_S32:
    case XLA_FFI_DataType_U32:
      return add<uint32_t>;
    default:
      require(dtype == XLA_FFI_DataType_S64 || dtype == XLA_FFI_DataType_U64);
      return add<uint64_t>;
  }
}

// Adds in the group's order, whichever device does it.
void sum_piece(std::span<const Call> members, size_t operand, size_t offset, size_t bytes, std::byte* sum) {
  const auto add = adder(members[0].input(operand).dtype());
  const std::byte* left = members[0].input(operand).data() + offset;
  if (members.size() == 1) std::memmove(sum, left, bytes);
  for (const Call& member : members.subspan(1)) {
    add(sum, left, member.input(operand).data() + offset, bytes);
    left = sum;
  }
}

size_t pieces_in(size_t bytes) { return (bytes + kPieceBytes - 1) / kPieceBytes; }
size_t grain_for(std::span<const Call> members) { return tuning::kCopyGrainBytes / kPieceBytes / members.size() + 1; }

// A bucket of operands is one range of pieces, so it needs no packing. A result may be its operand.
void sum_all(std::span<const Call> members) {
  const Call& first = members[0];
  std::vector<size_t> starts = {0};
  for (size_t operand = 0; operand < first.inputs(); ++operand) {
    require(first.input(operand).bytes() == first.output(operand).bytes());
    starts.push_back(starts.back() + pieces_in(first.input(operand).bytes()));
  }
  parallel_for(starts.back(), grain_for(members), [&](size_t begin, size_t end) {
    for (size_t piece = begin; piece < end; ++piece) {
      const size_t operand = std::ranges::upper_bound(starts, piece) - starts.begin() - 1;
      const size_t offset = (piece - starts[operand]) * kPieceBytes;
      const size_t bytes = std::min(kPieceBytes, first.input(operand).bytes() - offset);
      std::byte* sum = first.output(operand).data() + offset;
      sum_piece(members, operand, offset, bytes, sum);
      for (const Call& member : members.subspan(1)) std::memcpy(member.output(operand).data() + offset, sum, bytes);
    }
  });
}

// The operand is one block for each member.
void sum_blocks(std::span<const Call> members) {
  const size_t block = members[0].output(0).bytes(), pieces = pieces_in(block);
  require(members[0].input(0).bytes() == block * members.size());
  parallel_for(pieces * members.size(), grain_for(members), [&](size_t begin, size_t end) {
    for (size_t piece = begin; piece < end; ++piece) {
      const size_t rank = piece / pieces, offset = piece % pieces * kPieceBytes;
      sum_piece(members, 0, rank * block + offset, std::min(kPieceBytes, block - offset),
                members[rank].output(0).data() + offset);
    }
  });
}

// Fills each member's result with blocks of `bytes`, of which `source(member, block)` gives the address, or null for
// zeros.
template <typename Source>
void move_blocks(std::span<const Call> members, size_t blocks, size_t bytes, const Source& source) {
  require(members[0].output(0).bytes() == blocks * bytes);
  const size_t pieces = pieces_in(bytes);
  parallel_for(members.size() * blocks * pieces, tuning::kCopyGrainBytes / kPieceBytes, [&](size_t begin, size_t end) {
    for (size_t piece = begin; piece < end; ++piece) {
      const size_t rank = piece / pieces / blocks, block = piece / pieces % blocks;
      const size_t offset = piece % pieces * kPieceBytes, size = std::min(kPieceBytes, bytes - offset);
      std::byte* to = members[rank].output(0).data() + block * bytes + offset;
      const std::byte* from = source(rank, block);
      from ? std::memmove(to, from + offset, size) : std::memset(to, 0, size);
    }
  });
}

void gather_blocks(std::span<const Call> members) {
  move_blocks(members, members.size(), members[0].input(0).bytes(),
              [&](size_t, size_t block) { return members[block].input(0).data(); });
}

void exchange_blocks(std::span<const Call> members) {
  const size_t bytes = members[0].input(0).bytes() / members.size();
  move_blocks(members, members.size(), bytes,
              [&](size_t rank, size_t block) { return members[block].input(0).data() + rank * bytes; });
}

// The attribute `sources` has, beside each entry of `groups`, the position in the group of who sends to it, or -1.
void send_blocks(std::span<const Call> members) {
  const Call& first = members[0];
  const std::span<const int64_t> groups = first.array<int64_t>("groups"), sources = first.array<int64_t>("sources");
  require(sources.size() == groups.size());
  const int64_t* own = sources.data() + (group_of(first).data() - groups.data());
  move_blocks(members, 1, first.input(0).bytes(), [&](size_t rank, size_t) {
    require(own[rank] < std::ssize(members));
    return own[rank] < 0 ? nullptr : members[own[rank]].input(0).data();
  });
}

void device_index(const Call& call) {
  require(call.output(0).bytes() == sizeof(uint32_t));
  *call.output(0).as<uint32_t>() = device_of(call);
}

constexpr auto all_reduce = collective<sum_all>;
constexpr auto reduce_scatter = collective<sum_blocks>;
constexpr auto all_gather = collective<gather_blocks>;
constexpr auto all_to_all = collective<exchange_blocks>;
constexpr auto permute = collective<send_blocks>;

KEEL_HANDLER("keel_all_reduce", all_reduce);
KEEL_HANDLER("keel_reduce_scatter", reduce_scatter);
KEEL_HANDLER("keel_all_gather", all_gather);
KEEL_HANDLER("keel_all_to_all", all_to_all);
KEEL_HANDLER("keel_permute", permute);
KEEL_HANDLER("keel_device_index", device_index);

}  // namespace
}  // namespace keel
