// Moves values to the launch's swap file and back. The waiting is done on threads of its own, so no core idles for it.
#include <memory>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>

#include "xla_ffi/runtime/ffi_api.h"
#include "xla_ffi/runtime/handler.h"
#include "xla_ffi/runtime/instance.h"
#include "xla_ffi/runtime/swap_file.h"

namespace keel {
namespace {

// A loop has a swap stream of its own, so two may ask at once.
const SwapFile& file_of(const Call& call) {
  if (call.frame()->api != ffi_api()) throw Error(Code::kInvalidArgument, "Only Keel's runtime can swap.");
  Instance& instance = *Frame::of(call.frame()).next.instance;
  const std::lock_guard lock(instance.swap_mutex);
  if (!instance.swap_file) instance.swap_file = std::make_shared<SwapFile>();
  return *instance.swap_file;
}

// The launch, and with it the file and the memory, lasts until the completion is called.
template <typename Transfer>
void in_background(const Call& call, Transfer transfer) {
  const auto run = [transfer, complete = call.defer()] {
    std::optional<Error> error;
    try {
      transfer();
    } catch (const std::exception&) {
      error = current_error();
    }
    complete(std::move(error));
  };
  try {
    std::thread(run).detach();
  } catch (const std::system_error&) {
    run();
  }
}

// (value) -> token
void swap_out(const Call& call) {
  const std::span<const std::byte> data(call.input(0).data(), call.input(0).bytes());
  in_background(call,
                [&file = file_of(call), offset = call.scalar<int64_t>("offset"), data] { file.write(offset, data); });
}

// (token of swap_out, value) -> token. Its operands are all that matters: it is where the value's memory is let go.
void swap_done(const Call&) {}

// (token of swap_done) -> value
void swap_in(const Call& call) {
  const std::span<std::byte> data(call.output(0).data(), call.output(0).bytes());
  in_background(call,
                [&file = file_of(call), offset = call.scalar<int64_t>("offset"), data] { file.read(offset, data); });
}

KEEL_HANDLER("keel_swap_out", swap_out);
KEEL_HANDLER("keel_swap_done", swap_done);
KEEL_HANDLER("keel_swap_in", swap_in);

}  // namespace
}  // namespace keel
