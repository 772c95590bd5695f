// Comes before every source of the plugin. With its references to Python weak, the library also loads into a host that
// has no interpreter, and can say what is missing.
#pragma once

#define PyAPI_FUNC(type) __attribute__((weak, visibility("default"))) type
#define PyAPI_DATA(type) extern __attribute__((weak, visibility("default"))) type
