// A compiled program as PJRT sees it. One type serves as both its executable and its loaded executable.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "plugin/api.h"
#include "plugin/client.h"
#include "plugin/host.h"
#include "xla_ffi/handlers/courier.h"

namespace keel {

// What was compiled, and the answers to jaxlib's questions about it in the form that the ABI lends out.
struct Loaded : Compiled {
  Loaded(Compiled compiled, const pjrt::Client& client);

  // These two leave out the devices of other processes. If there are any, the roster has all.
  std::vector<pjrt::Device*> placement;
  std::vector<pjrt::LogicalDeviceIds> logical_ids;
  std::optional<Roster> roster;
  std::vector<pjrt::NamedValue> cost_values;
  std::vector<int> result_types, result_kinds;
  std::vector<int64_t> result_dimensions;
  std::vector<size_t> result_ranks;
  // The first two are null for row-major.
  std::vector<pjrt::Layout*> argument_layouts, result_layouts, spelled_argument_layouts, spelled_result_layouts;
  pjrt::TextList argument_memory_texts, result_memory_texts, argument_sharding_texts, result_sharding_texts;

  // Made on request.
  std::mutex text_mutex;
  std::string text;
  // How long the last launch took, or before the first the estimate.
  std::atomic<double> seconds;
};

struct pjrt::Executable {
  std::shared_ptr<Loaded> loaded;
  std::atomic<bool> deleted = false;
};

}  // namespace keel
