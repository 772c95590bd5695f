#pragma once

namespace keel {

// Makes Ctrl-C reach `interrupt` as well as Python, if Python's default handler is installed.
void arm_keyboard_interrupt();

// For a call that takes donated arguments. Python would raise KeyboardInterrupt as it returns, when the arguments are
// gone and the results not yet stored. So Ctrl-C during the call is held back: until Python asks for a result, as if
// the launch had run in the background, or for `tuning::kInterruptDelay`. A second Ctrl-C is not held.
class InterruptShield {
 public:
  InterruptShield();
  InterruptShield(const InterruptShield&) = delete;
  ~InterruptShield();

 private:
  bool is_outermost_ = false;
};

// Python is about to wait for a result.
void release_held_interrupt();

}  // namespace keel
