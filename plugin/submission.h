// One call of an executable, from PJRT's arguments to the end of its launch.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "plugin/buffer.h"
#include "plugin/executable.h"
#include "xla_ffi/runtime/interrupt.h"

namespace keel {

class Submission {
 public:
  // Checks the arguments and takes a reference to each. Nothing is donated yet.
  explicit Submission(const pjrt::LoadedExecutable_Execute& args);

  const Loaded& loaded() const { return *loaded_; }
  std::span<pjrt::Device* const> devices() const { return devices_; }
  bool takes_donations() const;
  // Such launches keep their order on each device. Other processes count on that of collectives.
  bool has_effects() const { return program_.has_effects() || (loaded_->roster && loaded_->roster->crosses); }
  // The launch starts only after that one has ended, well or not.
  void follow(std::shared_ptr<Outcome> earlier) { predecessors_.push_back(std::move(earlier)); }
  // Whether it need not wait for an argument or an earlier launch.
  bool can_start() const;
  // Whether it could get its memory now. Throws if an argument is known to have failed.
  bool would_start();
  // Whether anything but its buffer still refers to an argument that is about to be donated.
  bool donors_are_shared() const;

  // Runs the launch on this thread, and throws if it fails.
  void run_now(const pjrt::LoadedExecutable_Execute& args);
  // Gives the caller results that are pending until `run_later`.
  // If it then cannot start, the donated arguments become valid again.
  std::shared_ptr<Outcome> promise(const pjrt::LoadedExecutable_Execute& args);
  // Gives the error that the promised outcome must be set to, and lets go of all arrays.
  std::optional<Error> run_later();
  void cancel() { watch_.cancel(); }

 private:
  std::span<std::shared_ptr<Storage>> ports_of(size_t device);
  // Calls `visit(buffer, storage)` for each argument that the caller gives away.
  template <typename Visit>
  void for_each_donor(const pjrt::LoadedExecutable_Execute& args, const Visit& visit);
  void hand_out(const pjrt::LoadedExecutable_Execute& args, const std::shared_ptr<Outcome>& outcome);
  void await_predecessors();
  void run();

  std::shared_ptr<Loaded> loaded_;
  const Program& program_;
  std::span<pjrt::Device* const> devices_;
  const uint64_t stamp_;
  // For each device, the arguments and then the results.
  std::vector<std::shared_ptr<Storage>> storages_;
  std::vector<std::shared_ptr<Outcome>> predecessors_;
  // One for each donated argument of a queued launch, with its place in `storages_`.
  std::vector<std::pair<std::shared_ptr<Refund>, std::shared_ptr<Storage>*>> refunds_;
  // Until then no argument has been written.
  bool has_started_ = false;
  Watch watch_;
};

}  // namespace keel
