#pragma once

// libtorch exports ProcessGroupGloo, but its packages leave out the headers of Gloo that the
// class's own header includes. The build supplies empty ones, and these are the names that it
// mentions. None of them is constructed or called here.
#if !__has_include(<gloo/config.h>)

#include <chrono>
#include <string>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming): Gloo's own names.
namespace gloo {

class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
};

namespace rendezvous {
class Store {
 public:
  virtual ~Store() = default;
  virtual void set(const std::string& key, const std::vector<char>& value) = 0;
  virtual std::vector<char> get(const std::string& key) = 0;
  virtual void wait(const std::vector<std::string>& keys) = 0;
  virtual void wait(const std::vector<std::string>& keys,
                    const std::chrono::milliseconds& limit) = 0;
};
}  // namespace rendezvous

namespace transport {
class Device;
class UnboundBuffer {};
}  // namespace transport

}  // namespace gloo
// NOLINTEND(readability-identifier-naming)

#endif
