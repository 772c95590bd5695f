// The attributes of a call, in the form that XLA FFI handlers read.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace keel {

// Names must be added in increasing order, which handlers rely on.
class Attributes {
 public:
  Attributes();
  ~Attributes();
  Attributes(const Attributes&) = delete;

  void add_scalar(std::string_view name, XLA_FFI_DataType dtype, std::string_view bytes);
  void add_array(std::string_view name, XLA_FFI_DataType dtype, std::string_view bytes);
  void add_string(std::string_view name, std::string_view text);
  Attributes& add_dictionary(std::string_view name);

  const XLA_FFI_Attrs& view() const { return view_; }

 private:
  struct Entry;
  Entry& add(std::string_view name, XLA_FFI_AttrType type, std::string_view bytes);

  std::vector<std::unique_ptr<Entry>> entries_;
  std::vector<XLA_FFI_AttrType> types_;
  std::vector<XLA_FFI_ByteSpan*> names_;
  std::vector<void*> values_;
  XLA_FFI_Attrs view_ = {XLA_FFI_Attrs_STRUCT_SIZE};
};

}  // namespace keel
