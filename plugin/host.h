// What the PJRT side of the plugin needs from the Python side, without including it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "xla_ffi/runtime/program.h"

namespace keel {

// device.py's `Loaded`.
struct Compiled {
  std::shared_ptr<const Program> program;
  std::string name, fingerprint;
  std::vector<std::pair<std::string, float>> cost;
  int64_t code_bytes = 0;
  std::function<std::string()> serialize, stablehlo;

  std::vector<int> devices;
  int replicas = 1;
  // Serialised protocol buffers of XLA's.
  std::string options, device_assignment;
  std::vector<std::string> argument_shardings, result_shardings;
  std::vector<std::string> argument_memories, result_memories;
  // Each from minor to major, and empty for row-major.
  std::vector<std::vector<int64_t>> argument_orders, result_orders;
};

struct Host {
  // False once the interpreter is ending. From then on, a thread that asks for its lock may never get it.
  std::atomic<bool> is_alive = true;
  // The thread that ends it. Set before `is_alive` is cleared.
  std::thread::id last_thread;
  std::array<int64_t, 3> stablehlo_version;
  std::function<Compiled(std::string_view code, std::string_view options)> compile, deserialize;
  // Runs a blocking function without the interpreter's lock, which a callback may need.
  void (*unlocked)(const std::function<void()>& function) = nullptr;
};

Host& host();

// Has the jax_keel package fill in `host()`, and gives the number of devices that its settings ask for.
int join_session();

// Waits for the queued launches that have effects.
void await_queued_effects();
// For the end of the process: lets queued effects happen, cancels the other launches, and waits for them to stop.
void drain_launches();

}  // namespace keel
