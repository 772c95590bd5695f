// The profiler extension: gives jax.profiler each task that ran, on one line for each device and stream.
#include <map>
#include <string>
#include <utility>

#include "plugin/api.h"
#include "xla_ffi/runtime/profile.h"

namespace keel::pjrt {
namespace {

// Just enough of the protocol buffer encoding for an XSpace.
struct Message {
  Message& number(int field, uint64_t value) { return varint(field << 3).varint(value); }
  Message& text(int field, std::string_view value) {
    varint(field << 3 | 2).varint(value.size()).bytes += value;
    return *this;
  }
  Message& varint(uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
    bytes += static_cast<char>(value);
    return *this;
  }

  std::string bytes;
};

enum SpaceField { kPlanes = 1, kWarnings = 3 };
enum PlaneField { kId = 1, kName = 2, kLines = 3, kEventMetadata = 4 };
enum LineField { kTimestamp = 3, kEvents = 4 };
enum EventField { kMetadataId = 1, kOffset = 2, kDuration = 3 };
enum MapField { kKey = 1, kValue = 2 };

struct Plane {
  std::map<uint32_t, Message> lines;
  std::map<std::pair<const keel::Program*, uint32_t>, uint64_t> sites;
  Message metadata;
};

struct Profiler {
  void stop() {
    if (!std::exchange(running, false)) return;
    const Profile profile = stop_profile();
    const auto picoseconds = [](Clock::duration time) { return std::max<int64_t>(time / Nanoseconds(1), 0) * 1000; };
    std::map<int, Plane> planes;
    for (const Profile::Span& span : profile.spans) {
      Plane& plane = planes[span.ordinal];
      const CallTask& call = span.program->calls[span.call];
      const auto [site, is_new] = plane.sites.try_emplace({span.program, call.site}, plane.sites.size() + 1);
      if (is_new) {
        const std::string name = span.program->imports.describe(call.site);
        const std::string entry = Message().number(kId, site->second).text(kName, name).bytes;
        plane.metadata.text(kEventMetadata, Message().number(kKey, site->second).text(kValue, entry).bytes);
      }
      plane.lines[call.stream].text(kEvents, Message()
                                                 .number(kMetadataId, site->second)
                                                 .number(kOffset, picoseconds(span.start - start))
                                                 .number(kDuration, picoseconds(span.end - span.start))
                                                 .bytes);
    }
    for (auto& [ordinal, plane] : planes) {
      Message& message = plane.metadata.number(kId, ordinal);
      message.text(kName, "/device:CUSTOM:Keel " + std::to_string(ordinal));
      for (auto& [stream, line] : plane.lines) {
        line.number(kId, stream).text(kName, "Keel stream " + std::to_string(stream)).number(kTimestamp, start_of_day);
        message.text(kLines, line.bytes);
      }
      space.text(kPlanes, message.bytes);
    }
    if (profile.dropped) space.text(kWarnings, "Keel left out its last " + std::to_string(profile.dropped) + " tasks.");
  }

  using Nanoseconds = std::chrono::nanoseconds;
  bool running = false;
  Clock::time_point start;
  int64_t start_of_day = 0;
  Message space;
};

struct Create {
  size_t struct_size;
  Text options;
  Profiler* profiler;
};

// Destroy, start and stop have only the first two fields.
struct Use {
  size_t struct_size;
  Profiler* profiler;
  List<const char> buffer;
};

// None of these fails, so the functions on errors are never called. jaxlib 0.10.2 crashes on a table of any other size.
struct ProfilerApi {
  size_t struct_size = sizeof(ProfilerApi);
  void* unused[4] = {};
  void* (*create)(Create*) = [](Create* args) -> void* {
    args->profiler = pjrt::create<Profiler>();
    return nullptr;
  };
  void* (*destroy)(Use*) = [](Use* args) -> void* {
    if (args->profiler->running) stop_profile();
    pjrt::destroy(args->profiler);
    return nullptr;
  };
  void* (*start)(Use*) = [](Use* args) -> void* {
    args->profiler->running = true;
    args->profiler->start = Clock::now();
    args->profiler->start_of_day = std::chrono::system_clock::now().time_since_epoch() / Profiler::Nanoseconds(1);
    start_profile();
    return nullptr;
  };
  void* (*stop)(Use*) = [](Use* args) -> void* {
    args->profiler->stop();
    return nullptr;
  };
  void* (*collect_data)(Use*) = [](Use* args) -> void* {
    args->buffer = args->profiler->space.bytes;
    return nullptr;
  };
};

}  // namespace

Extension_Base* profiler_extension(Extension_Base* next) {
  static ProfilerApi functions;
  static struct {
    Extension_Base base;
    ProfilerApi* profiler_api;
    int64_t traceme_context_id;
  } extension = {{sizeof extension, kProfilerExtension, next}, &functions, 0};
  return &extension.base;
}

}  // namespace keel::pjrt
