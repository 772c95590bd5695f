# The C++ runtime and its tests, for projects that build with Bazel. The Python package is built by CMake.
package(default_visibility = ["//visibility:public"])

licenses(["notice"])

# Contraction would make a handler's results depend on the compiler.
COPTS = [
    "-std=c++20",
    "-ffp-contract=off",
]

cc_library(
    name = "runtime",
    srcs = glob([
        "xla_ffi/runtime/**/*.cc",
        "xla_ffi/handlers/**/*.cc",
    ]),
    hdrs = glob([
        "xla_ffi/runtime/**/*.h",
        "xla_ffi/handlers/**/*.h",
    ]),
    copts = COPTS,
    linkopts = ["-pthread"],
    deps = ["@jaxlib//:ffi_headers"],
    # Nothing refers to a handler but its own registration.
    alwayslink = True,
)

[
    cc_test(
        name = source[len("xla_ffi/tests/"):-len(".cc")],
        srcs = [source] + glob(["xla_ffi/tests/*.h"]),
        copts = COPTS,
        linkstatic = True,
        deps = [":runtime"],
    )
    for source in glob(["xla_ffi/tests/*_test.cc"])
]
