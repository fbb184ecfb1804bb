#include <dlfcn.h>
#include <torch/version.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace blockgraph::detail {
namespace {

/// Runs before the library's other initialisers, which would crash in another libtorch. For the
/// same reason it cannot throw.
[[gnu::constructor(101)]] void check_loaded_libtorch() {
  void* symbol = dlsym(RTLD_DEFAULT, "aoti_torch_abi_version");
  const uint64_t loaded = symbol != nullptr ? reinterpret_cast<uint64_t (*)()>(symbol)() : 0;
  const int major = static_cast<uint8_t>(loaded >> 56);
  const int minor = static_cast<uint8_t>(loaded >> 48);
  if (major == TORCH_VERSION_MAJOR && minor == TORCH_VERSION_MINOR) return;
  std::fprintf(stderr, "blockgraph was built with libtorch %d.%d, but this process has loaded ",
               TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR);
  if (Dl_info library{}; dladdr(symbol, &library) != 0) {
    std::fprintf(stderr, "libtorch %d.%d from %s", major, minor, library.dli_fname);
  } else {
    std::fputs("an older one", stderr);
  }
  std::fputs(". Build blockgraph again with -Dlibtorch=FOLDER.\n", stderr);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace
}  // namespace blockgraph::detail
