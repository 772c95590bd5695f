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
constexpr int kEveryone = -1;

// A range of one operand, and the rank that adds it up.
struct Share {
  size_t operand, offset, bytes;
  int owner;
};

std::vector<Share> share_out(const Call& call, int ranks) {
  size_t total = 0;
  for (size_t operand = 0; operand < call.inputs(); ++operand) total += call.input(operand).bytes();
  const bool is_whole = ranks == 2 || total < kLeastSharedOutBytes;
  const size_t quota = is_whole ? total + 1 : total / ranks + 1;
  std::vector<Share> shares;
  int owner = is_whole ? kEveryone : 0;
  for (size_t operand = 0, filled = 0; operand < call.inputs(); ++operand) {
    for (size_t offset = 0, size = call.input(operand).bytes(); offset < size;) {
      const size_t room = (quota - filled + kWidestElement - 1) / kWidestElement * kWidestElement;
      const size_t bytes = std::min(size - offset, room);
      shares.push_back({operand, offset, bytes, owner});
      offset += bytes;
      if ((filled += bytes) >= quota) ++owner, filled = 0;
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
    for (size_t operand = 0; operand < first.inputs(); ++operand) {
      require_agreement(first.input(operand).bytes() == first.output(operand).bytes());
      own.add(first.input(operand).dtype(), first.input(operand).bytes());
      for (const Call& call : group.calls) own.at(call.input(operand).data());
      own.at(first.output(operand).data());
    }
    own.compute();

    const std::vector<Share> shares = share_out(first, group.ranks);
    const auto owns = [](int rank, const Share& share) { return share.owner == rank || share.owner == kEveryone; };
    size_t owned = 0;
    for (const Share& share : shares) owned += owns(group.rank, share) ? share.bytes : 0;
    const Block scratch = Allocator::shared().allocate(owned * (group.ranks - 1));
    std::byte* vacant = scratch.data();
    Mail terms(group.rank, group.ranks), totals(group.rank, group.ranks);
    Sums sums(group.ranks, 1);
    for (const Share& share : shares) {
      std::byte* const data = first.output(share.operand).data() + share.offset;
      const bool is_mine = owns(group.rank, share);
      if (is_mine) sums.add(first.input(share.operand).dtype(), share.bytes);
      for (int from = 0; from < group.ranks; ++from) {
        std::byte* const term = is_mine && from != group.rank ? std::exchange(vacant, vacant + share.bytes) : data;
        if (is_mine) sums.at(term);
        if (share.owner == kEveryone) {
          terms.add_for_all(from, term, share.bytes);
        } else if (from != share.owner) {
          terms.add(from, share.owner, term, share.bytes);
        }
      }
      if (is_mine) sums.at(data);
      if (share.owner != kEveryone) totals.add_for_all(share.owner, data, share.bytes);
    }
    courier_.deliver(terms);
    sums.compute();
    courier_.deliver(totals);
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
