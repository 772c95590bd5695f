// The communicator for devices of one process.
#include <algorithm>
#include <cstring>

#include "xla_ffi/handlers/communicator.h"
#include "xla_ffi/runtime/thread_pool.h"
#include "xla_ffi/runtime/tuning.h"

namespace keel {
namespace {

// A piece is summed in the first-level cache.
constexpr size_t kPieceBytes = 8 << 10;

size_t pieces_in(size_t bytes) { return (bytes + kPieceBytes - 1) / kPieceBytes; }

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
      require_agreement(dtype == XLA_FFI_DataType_S64 || dtype == XLA_FFI_DataType_U64);
      return add<uint64_t>;
  }
}

// Fills each member's result with blocks of `bytes`, of which `source(member, block)` gives the address, or null for
// zeros.
template <typename Source>
void move_blocks(std::span<const Call> members, size_t blocks, size_t bytes, const Source& source) {
  require_agreement(members[0].output(0).bytes() == blocks * bytes);
  const size_t pieces = pieces_in(bytes);
  parallel_for(members.size() * blocks * pieces, tuning::kCopyGrainBytes / kPieceBytes, [&](size_t begin, size_t end) {
    for (size_t piece = begin; piece < end; ++piece) {
      const size_t member = piece / pieces / blocks, block = piece / pieces % blocks;
      const size_t offset = piece % pieces * kPieceBytes, size = std::min(kPieceBytes, bytes - offset);
      std::byte* to = members[member].output(0).data() + block * bytes + offset;
      const std::byte* from = source(member, block);
      from ? std::memmove(to, from + offset, size) : std::memset(to, 0, size);
    }
  });
}

struct SharedMemory final : Communicator {
  // A bucket of operands is one range of pieces, so it needs no packing.
  void all_reduce(const Group& group) override {
    Sums sums(group.calls.size(), group.calls.size());
    for (size_t operand = 0; operand < group.calls[0].inputs(); ++operand) {
      const Array first = group.calls[0].input(operand);
      require_agreement(first.bytes() == group.calls[0].output(operand).bytes());
      sums.add(first.dtype(), first.bytes());
      for (const Call& call : group.calls) sums.at(call.input(operand).data());
      for (const Call& call : group.calls) sums.at(call.output(operand).data());
    }
    sums.compute();
  }

  void reduce_scatter(const Group& group) override {
    const size_t count = group.calls.size(), bytes = group.calls[0].output(0).bytes();
    require_agreement(group.calls[0].input(0).bytes() == bytes * count);
    Sums sums(count, 1);
    for (size_t member = 0; member < count; ++member) {
      sums.add(group.calls[0].input(0).dtype(), bytes);
      for (const Call& call : group.calls) sums.at(call.input(0).data() + member * bytes);
      sums.at(group.calls[member].output(0).data());
    }
    sums.compute();
  }

  void all_gather(const Group& group) override {
    move_blocks(group.calls, group.calls.size(), group.calls[0].input(0).bytes(),
                [&](size_t, size_t block) { return group.calls[block].input(0).data(); });
  }

  void all_to_all(const Group& group) override {
    const size_t bytes = group.calls[0].input(0).bytes() / group.calls.size();
    move_blocks(group.calls, group.calls.size(), bytes,
                [&](size_t member, size_t block) { return group.calls[block].input(0).data() + member * bytes; });
  }

  void permute(const Group& group) override {
    move_blocks(group.calls, 1, group.calls[0].input(0).bytes(), [&](size_t member, size_t) {
      return group.senders[member] < 0 ? nullptr : group.calls[group.senders[member]].input(0).data();
    });
  }
};

}  // namespace

void run_in_shared_memory(Collective collective, const Group& group) { (SharedMemory().*collective)(group); }

void require_agreement(bool condition) {
  if (!condition) throw Error(Code::kInvalidArgument, "The operands and attributes of a collective do not agree.");
}

void Sums::add(XLA_FFI_DataType dtype, size_t bytes) {
  sums_.push_back({adder(dtype), bytes, pieces_});
  pieces_ += pieces_in(bytes);
}

void Sums::compute() const {
  parallel_for(pieces_, tuning::kCopyGrainBytes / kPieceBytes / terms_ + 1, [&](size_t begin, size_t end) {
    std::byte partial[kPieceBytes];
    for (size_t piece = begin; piece < end; ++piece) {
      const auto sum = std::ranges::upper_bound(sums_, piece, {}, &Sum::first_piece) - 1;
      const size_t offset = (piece - sum->first_piece) * kPieceBytes;
      const size_t bytes = std::min(kPieceBytes, sum->bytes - offset);
      std::byte* const* terms = &addresses_[(sum - sums_.begin()) * (terms_ + results_)];
      const std::byte* total = terms[0] + offset;
      for (size_t term = 1; term < terms_; ++term) {
        std::byte* next = term + 1 < terms_ ? partial : terms[terms_] + offset;
        sum->add(next, total, terms[term] + offset, bytes);
        total = next;
      }
      for (std::byte* result : std::span(terms + terms_, results_)) {
        if (result + offset != total) std::memcpy(result + offset, total, bytes);
      }
    }
  });
}

}  // namespace keel
