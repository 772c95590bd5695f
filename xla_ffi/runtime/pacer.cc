#include "xla_ffi/runtime/pacer.h"

#include <algorithm>
#include <utility>

#include "xla_ffi/runtime/tuning.h"

namespace keel {

void Pacer::lap(Clock::time_point now, uint32_t kernels) {
  const Clock::duration time = now - std::exchange(stamp_, now);
  if (warm_up_.count() > 0) {
    warm_up_ -= time;
    return;
  }
  time_ += time;
  if (++laps_ < tuning::kPaceLaps || time_ < tuning::kPaceWindow) return;
  judge(std::chrono::duration<double>(std::exchange(time_, {})).count() / std::exchange(laps_, 0), kernels);
}

void Pacer::judge(double seconds, uint32_t kernels) {
  if (!on_trial_) {
    usual_ = std::min(seconds, std::exchange(last_, seconds));
    windows_to_trial_ = std::max(windows_to_trial_ - 1, 0);
    on_trial_ = windows_to_trial_ == 0 && (alone_ || usual_ < kernels * tuning::kSmallKernelSeconds);
    if (on_trial_) toggle();
    return;
  }
  on_trial_ = false;
  const double loss = seconds / usual_ - 1;
  // A win may have been luck, so it is soon challenged. A loss is not repeated until it has been earned back.
  windows_to_trial_ = static_cast<int>(std::clamp(loss / tuning::kTrialShare, 8.0, 200.0));
  if (loss < -tuning::kTrialShare) {
    last_ = seconds;
  } else {
    toggle();
  }
}

void Pacer::toggle() {
  alone_ = !alone_;
  warm_up_ = tuning::kPaceWarmUp;
}

}  // namespace keel
