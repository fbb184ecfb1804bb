#pragma once

#include <cstdlib>  // Defines the macros by which the two libraries are known.

// This folder holds all that depends on the operating system, the processor, the C library or the
// C++ library. It needs POSIX and the Itanium C++ ABI. Each function that needs more says what it
// answers without that, and callers stay right with that answer. Defining BLOCKGRAPH_PLAIN_POSIX
// selects those answers on any system.

#if defined(__linux__) && defined(__GLIBC__) && defined(__GLIBCXX__) && \
    !defined(BLOCKGRAPH_PLAIN_POSIX)
/// Whether this is Linux with glibc and libstdc++.
#define BLOCKGRAPH_GNU_LINUX 1
#else
#define BLOCKGRAPH_GNU_LINUX 0
#endif
