"""The only code that writes LLVM's text, or calls LLVM."""
