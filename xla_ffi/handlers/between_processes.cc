// The communicator for devices of several processes. Only bytes cross, and Keel adds them up itself: first the members
// of each process in the group's order, then the processes by rank. So every process gets the same bits.
#include <algorithm>
#include <cstring>

#include "xla_ffi/handlers/communicator.h"
#include "xla_ffi/handlers/courier.h"
#include "xla_ffi/runtime/allocator.h"

namespace keel {
namespace {

// Below this, a second trip over the wire costs more than sending all terms to everyone.
constexpr size_t kLeastSharedOutBytes = 64 << 10;
// A cut between two processes' shares splits no element.
constexpr size_t kWidestElement = 16;

// A range of the bucket.
struct Piece {
  XLA_FFI_DataType dtype;
  std::byte* data;
  size_t bytes;
};
using Share = std::vector<Piece>;

// Cuts the results into `count` shares. None has more than its even part and `kWidestElement` bytes.
std::vector<Share> share_out(const Call& call, size_t total, size_t count) {
  const size_t quota = total / count + 1;
  std::vector<Share> shares(count);
  for (size_t result = 0, share = 0, filled = 0; result < call.outputs(); ++result) {
    const Array array = call.output(result);
    for (size_t offset = 0; offset < array.bytes();) {
      const size_t room = (quota - filled + kWidestElement - 1) / kWidestElement * kWidestElement;
      const size_t bytes = std::min(array.bytes() - offset, room);
      shares[share].push_back({array.dtype(), array.data() + offset, bytes});
      offset += bytes;
      if ((filled += bytes) >= quota) ++share, filled = 0;
    }
  }
  return shares;
}

class BetweenProcesses final : public Communicator {
 public:
  explicit BetweenProcesses(Courier& courier) : courier_(courier) {}

  void all_reduce(const Group& group) override {
    const Call& first = group.calls[0];
    Sums own(group.calls.size(), 1);
    size_t total = 0;
    for (size_t operand = 0; operand < first.inputs(); ++operand) {
      require_agreement(first.input(operand).bytes() == first.output(operand).bytes());
      own.add(first.input(operand).dtype(), first.input(operand).bytes());
      for (const Call& call : group.calls) own.at(call.input(operand).data());
      own.at(first.output(operand).data());
      total += first.input(operand).bytes();
    }
    own.compute();

    // In each round, either every rank adds up the one share, or each has its own.
    const size_t owners = group.ranks == 2 || total < kLeastSharedOutBytes ? 1 : group.ranks;
    const size_t rounds = total / (owners * (courier_.room() - kWidestElement)) + 1;
    const std::vector<Share> shares = share_out(first, total, rounds * owners);
    for (size_t round = 0; round < rounds; ++round) add_up(group, std::span(shares).subspan(round * owners, owners));
    copy_to_other_members(group);
  }

  void reduce_scatter(const Group& group) override {
    const Array operand = group.calls[0].input(0);
    const size_t bytes = group.calls[0].output(0).bytes(), locals = group.calls.size();
    require_agreement(operand.bytes() == bytes * group.members.size());
    const Block joined = Allocator::shared().allocate(locals > 1 ? operand.bytes() : 0);
    std::byte* const blocks = locals > 1 ? joined.data() : operand.data();
    Sums own(locals, 1), sums(group.ranks, 1);
    own.add(operand.dtype(), operand.bytes());
    for (const Call& call : group.calls) own.at(call.input(0).data());
    own.at(blocks);
    own.compute();

    const Block scratch = Allocator::shared().allocate(locals * bytes * (group.ranks - 1));
    std::byte *vacant = scratch.data(), *block = blocks;
    Mail mail(group.rank, group.ranks);
    for (const auto [owner, call] : group.members) {
      if (call >= 0) sums.add(operand.dtype(), bytes);
      for (int from = 0; from < group.ranks; ++from) {
        std::byte* const term = call >= 0 && from != owner ? std::exchange(vacant, vacant + bytes) : block;
        if (call >= 0) sums.at(term);
        if (from != owner) mail.add(from, owner, term, bytes);
      }
      if (call >= 0) sums.at(group.calls[call].output(0).data());
      block += bytes;
    }
    courier_.deliver(mail);
    sums.compute();
  }

  void all_gather(const Group& group) override {
    const size_t bytes = group.calls[0].input(0).bytes();
    require_agreement(group.calls[0].output(0).bytes() == bytes * group.members.size());
    std::byte* block = group.calls[0].output(0).data();
    Mail mail(group.rank, group.ranks);
    for (const auto [from, call] : group.members) {
      if (call >= 0) copy_bytes(block, group.calls[call].input(0).data(), bytes);
      mail.add_for_all(from, block, bytes);
      block += bytes;
    }
    courier_.deliver(mail);
    copy_to_other_members(group);
  }

  void all_to_all(const Group& group) override {
    const size_t count = group.members.size(), bytes = group.calls[0].input(0).bytes() / count;
    require_agreement(group.calls[0].output(0).bytes() == bytes * count);
    Mail mail(group.rank, group.ranks);
    for (size_t from = 0; from < count; ++from) {
      for (size_t to = 0; to < count; ++to) move(group, mail, {from, to * bytes}, {to, from * bytes}, bytes);
    }
    courier_.deliver(mail);
  }

  void permute(const Group& group) override {
    const size_t bytes = group.calls[0].input(0).bytes();
    require_agreement(group.calls[0].output(0).bytes() == bytes);
    Mail mail(group.rank, group.ranks);
    for (size_t to = 0; to < group.members.size(); ++to) {
      if (group.senders[to] >= 0) {
        move(group, mail, {static_cast<size_t>(group.senders[to]), 0}, {to, 0}, bytes);
      } else if (const int call = group.members[to].call; call >= 0) {
        std::memset(group.calls[call].output(0).data(), 0, bytes);
      }
    }
    courier_.deliver(mail);
  }

 private:
  struct Place {
    size_t member, offset;
  };

  // The terms are read where they arrive.
  void add_up(const Group& group, std::span<const Share> shares) {
    Mail terms(group.rank, group.ranks), totals(group.rank, group.ranks);
    for (int owner = 0; owner < group.ranks; ++owner) {
      for (const Piece& piece : shares[owner % shares.size()]) {
        for (int from = 0; from < group.ranks; ++from) {
          if (from != owner) terms.add(from, owner, piece.data, piece.bytes);
        }
        if (shares.size() > 1) totals.add_for_all(owner, piece.data, piece.bytes);
      }
    }
    const std::vector<std::span<const std::byte>> arrived = courier_.exchange(terms);
    Sums sums(group.ranks, 1);
    size_t offset = 0;
    for (const Piece& piece : shares[group.rank % shares.size()]) {
      sums.add(piece.dtype, piece.bytes);
      for (int from = 0; from < group.ranks; ++from) {
        sums.at(from == group.rank ? piece.data : const_cast<std::byte*>(&arrived[from][offset]));
      }
      sums.at(piece.data);
      offset += piece.bytes;
    }
    sums.compute();
    courier_.deliver(totals);
  }

  // From one member's operand to another's result, wherever the two are.
  static void move(const Group& group, Mail& mail, Place from, Place to, size_t bytes) {
    const Group::Member sender = group.members[from.member], receiver = group.members[to.member];
    std::byte* source = sender.call < 0 ? nullptr : group.calls[sender.call].input(0).data() + from.offset;
    std::byte* target = receiver.call < 0 ? nullptr : group.calls[receiver.call].output(0).data() + to.offset;
    if (source && target) copy_bytes(target, source, bytes);
    if (sender.rank != receiver.rank) mail.add(sender.rank, receiver.rank, source ? source : target, bytes);
  }

  static void copy_to_other_members(const Group& group) {
    for (const Call& call : std::span(group.calls).subspan(1)) {
      for (size_t result = 0; result < call.outputs(); ++result) {
        copy_bytes(call.output(result).data(), group.calls[0].output(result).data(), call.output(result).bytes());
      }
    }
  }

  Courier& courier_;
};

}  // namespace

void run_between_processes(Collective collective, const Group& group, Courier& courier) {
  (BetweenProcesses(courier).*collective)(group);
}

}  // namespace keel
