#include "xla_ffi/runtime/attributes.h"

#include <algorithm>
#include <cstddef>
#include <string>

#include "xla_ffi/runtime/handler.h"

namespace keel {

struct Attributes::Entry {
  union {
    XLA_FFI_Scalar scalar;
    XLA_FFI_Array array;
    XLA_FFI_ByteSpan string;
  } value;
  XLA_FFI_ByteSpan name_span;
  std::string name;
  // Heap memory is aligned for any element type.
  std::vector<char> bytes;
  std::unique_ptr<Attributes> dictionary;
};

Attributes::Attributes() = default;
Attributes::~Attributes() = default;

Attributes::Entry& Attributes::add(std::string_view name, XLA_FFI_AttrType type, std::string_view bytes) {
  if (!entries_.empty() && entries_.back()->name >= name) {
    throw Error(Code::kInvalidArgument, "The program is malformed: attributes are out of order.");
  }
  Entry& entry = *entries_.emplace_back(std::make_unique<Entry>());
  entry.name = name;
  entry.name_span = {entry.name.data(), name.size()};
  entry.bytes.resize(bytes.size() + 1);
  std::ranges::copy(bytes, entry.bytes.begin());
  types_.push_back(type);
  names_.push_back(&entry.name_span);
  values_.push_back(&entry.value);
  view_.size = static_cast<int64_t>(entries_.size());
  view_.types = types_.data();
  view_.names = names_.data();
  view_.attrs = values_.data();
  return entry;
}

void Attributes::add_scalar(std::string_view name, XLA_FFI_DataType dtype, std::string_view bytes) {
  Entry& entry = add(name, XLA_FFI_AttrType_SCALAR, bytes);
  entry.value.scalar = {dtype, entry.bytes.data()};
}

void Attributes::add_array(std::string_view name, XLA_FFI_DataType dtype, std::string_view bytes) {
  Entry& entry = add(name, XLA_FFI_AttrType_ARRAY, bytes);
  entry.value.array = {dtype, bytes.size() / element_bytes(dtype), entry.bytes.data()};
}

void Attributes::add_string(std::string_view name, std::string_view text) {
  Entry& entry = add(name, XLA_FFI_AttrType_STRING, text);
  entry.value.string = {entry.bytes.data(), text.size()};
}

Attributes& Attributes::add_dictionary(std::string_view name) {
  Entry& entry = add(name, XLA_FFI_AttrType_DICTIONARY, {});
  entry.dictionary = std::make_unique<Attributes>();
  values_.back() = &entry.dictionary->view_;
  return *entry.dictionary;
}

}  // namespace keel
