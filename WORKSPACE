workspace(name = "keel")

load("//tools/bazel:jaxlib.bzl", "jaxlib_headers")

jaxlib_headers(name = "jaxlib")
