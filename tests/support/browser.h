#pragma once

#include <sys/types.h>

#include <nlohmann/json.hpp>

#include "support/scratch.h"

namespace support {

/// Headless Chromium with one tab, driven over its DevTools pipe. It can resolve no host name.
class Browser {
 public:
  /// Null if there is no Chromium on PATH.
  static std::unique_ptr<Browser> start();
  Browser(const Browser&) = delete;
  Browser& operator=(const Browser&) = delete;
  ~Browser();

  /// Returns once the page has been painted.
  void open(const std::filesystem::path& file);
  /// The value of a JavaScript expression, awaited.
  nlohmann::json evaluate(const std::string& expression);

  // Real input events. `element` is an expression, and the mouse goes to the middle of its value.
  void hover(const std::string& element);
  void click(const std::string& element, int times = 1);
  void drag(const std::string& element, double dx, double dy);
  void scroll(const std::string& element, double dy, bool with_control);
  void type(const std::string& text);
  void press(const std::string& key);

  /// Since `open`: uncaught exceptions, all that went to the console, and requests but the page's.
  const std::vector<std::string>& complaints();

 private:
  Browser() = default;
  nlohmann::json call(const std::string& method,
                      const nlohmann::json& parameters = nlohmann::json::object());
  nlohmann::json receive();
  void mouse(const std::string& type, nlohmann::json parameters = nlohmann::json::object());

  Scratch profile_;
  pid_t process_ = 0;
  int socket_ = -1;
  int calls_ = 0;
  bool loaded_ = false;
  std::string session_, unread_;
  double x_ = 0, y_ = 0;
  std::vector<std::string> complaints_;
};

}  // namespace support
