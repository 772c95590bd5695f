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
  const pjrt::Device& first_device() const { return *devices_[0]; }
  bool arguments_are_known() const;
  // Whether anything but its buffer still refers to an argument that is about to be donated.
  bool donors_are_shared() const;

  // Runs the launch on this thread, and throws if it fails.
  void run_now(const pjrt::LoadedExecutable_Execute& args);
  // Gives the caller results that are pending until `run_later`.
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
  void run();

  std::shared_ptr<Loaded> loaded_;
  const Program& program_;
  std::span<pjrt::Device* const> devices_;
  // For each device, the arguments and then the results.
  std::vector<std::shared_ptr<Storage>> storages_;
  Watch watch_;
};

}  // namespace keel
