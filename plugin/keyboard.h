#pragma once

namespace keel {

// Makes Ctrl-C reach `interrupt` as well as Python, if Python's default handler is installed.
void arm_keyboard_interrupt();

}  // namespace keel
