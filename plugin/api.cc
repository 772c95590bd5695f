#include "plugin/api.h"

#include <algorithm>
#include <utility>

#include "plugin/host.h"

namespace keel::pjrt {

struct Error {
  const Error_FunctionTable* vtable;
  Code code;
  std::string message;
};

namespace {

constexpr Error_FunctionTable kErrorFunctions = {
    sizeof(Error_FunctionTable),
    sizeof(void*),
    nullptr,
    destroy<Error>,
    [](const Error* error, const char** message, size_t* size) {
      *message = error->message.data();
      *size = error->message.size();
    },
    [](const Error* error) { return static_cast<int>(error->code); },
    [](const Error*, void*, void*) {},
};

struct Api : Header {
  Api() : Header{sizeof(Api) - sizeof later, profiler_extension(shardings_extension(layouts_extension(nullptr)))} {
    later.fill(unimplemented);
    Table table(functions);
    table.define([](Error_Destroy& args) { destroy(args.error); });
    table.define([](Error_Message& args) { args.message = args.error->message; });
    table.define([](Error_GetCode& args) { args.code = static_cast<int>(args.error->code); });
    table.define([](Error_ForEachPayload&) {});
    table.define([](Plugin_Initialize&) {});
    table.define([](Plugin_Attributes& args) {
      // Without the first, JAX sends modules in an old version of the dialect.
      static const std::array<NamedValue, 3> attributes = [] {
        std::array values = {named("stablehlo_current_version", kInt64List),
                             named("stablehlo_minimum_version", kInt64List), named("xla_version", kInt64)};
        static constexpr int64_t kMinimum[] = {0, 9, 0};
        values[0].int64_array_value = host().stablehlo_version.data();
        values[1].int64_array_value = kMinimum;
        values[0].value_size = values[1].value_size = 3;
        values[2].int64_value = 2;
        return values;
      }();
      args.attributes = attributes;
    });
    define_events(table);
    define_client(table);
    define_buffers(table);
    define_executables(table);
    define_dispatch(table);
  }

  Api_Version version = {{sizeof(Api_Version)}, 0, kMinorVersion};
  std::array<Table::Function, kSlots> functions;
  // In case a later jaxlib calls a later function without looking at the size.
  std::array<Table::Function, 64> later;
};

}  // namespace

Error* make_error(const keel::Error& error) { return create<Error>(Error{&kErrorFunctions, error.code, error.what()}); }

Error* unimplemented(void*) {
  return make_error(keel::Error(Code::kUnimplemented, "The keel device does not support this part of PJRT."));
}

Table::Table(std::span<Function> slots) : slots_(slots) { std::ranges::fill(slots, unimplemented); }

const void* api() {
  static const Api instance;
  return &instance;
}

OwnedText give(std::string text) {
  std::string* owner = create<std::string>(std::move(text));
  return {{owner->data(), owner->size()}, owner, [](void* owner) { destroy(static_cast<std::string*>(owner)); }};
}

NamedValue named(std::string_view name, NamedValueType type) {
  return {{sizeof(NamedValue)}, {name.data(), name.size()}, type, {}, 1};
}

void TextList::assign(std::vector<std::string> texts) {
  texts_ = std::move(texts);
  for (const std::string& text : texts_) {
    pointers_.push_back(text.data());
    sizes_.push_back(text.size());
  }
}

}  // namespace keel::pjrt

extern "C" [[gnu::visibility("default")]] const void* GetPjrtApi() { return keel::pjrt::api(); }

keel::Host& keel::host() {
  static Host* instance = pjrt::create<Host>();
  return *instance;
}
