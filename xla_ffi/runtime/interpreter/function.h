// Runs a generated function from its LLVM text, with the results of LLVM's code.
//
// One pass over the text writes machine code that works on a frame, in a small part of the time of LLVM's quickest
// build. A kernel runs so until its optimised code is there. The text is the builder's, and nothing else is understood.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace keel::interpreter {

class Function {
 public:
  // Null if the text has an instruction or a type that the interpreter lacks, or needs too large a frame, or if the
  // system refuses executable memory.
  static std::unique_ptr<Function> read(std::string_view text);

  Function() = default;
  Function(const Function&) = delete;
  ~Function();

  // The functions and tables that it refers to. All must be linked before it runs.
  const std::vector<std::string>& imports() const { return imports_; }
  // A procedure may be machine code, and a C library's function must be. Any other function must be interpreted.
  void link(size_t import, uintptr_t address);

  // It stands where the address of machine code would, which never has the top bit.
  uintptr_t address() const { return reinterpret_cast<uintptr_t>(this) | kMark; }
  static const Function* at(uintptr_t address) {
    return address & kMark ? reinterpret_cast<const Function*>(address ^ kMark) : nullptr;
  }

  // Argument i is at `base + arguments[i]`.
  void call(const std::byte* base, const int32_t* arguments, std::byte* result) const;
  void launch(void* const* buffers, const int64_t* extents, int64_t begin, int64_t end, void* scratch,
              const void* cancel) const;

 private:
  friend class Reader;
  static constexpr uintptr_t kMark = uintptr_t{1} << 63;

  struct Slot {
    int32_t at = 0, bytes = 0;
  };

  // False if the system gives no memory that can be executed.
  bool place(std::span<const uint8_t> code);

  void* code_ = nullptr;
  size_t code_bytes_ = 0;
  std::vector<std::byte> constants_;
  int32_t value_bytes_ = 0;
  std::vector<Slot> parameters_;
  Slot result_;
  std::vector<std::string> imports_;
  std::vector<int32_t> import_slots_;
};

}  // namespace keel::interpreter
