// What device.c and compiler.c share.

#pragma once

#include "plugbay.h"

// One open device. Keep the SDK's context here, never in a global.
typedef struct {
    const PlugbayHost *host;
} Device;

extern const PlugbayCompiler compiler;

// The host's strings have no terminator.
static inline int same(PlugbayStr a, PlugbayStr b) {
    return a.length == b.length && memcmp(a.data, b.data, a.length) == 0;
}
