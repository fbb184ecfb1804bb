#include "support/browser.h"

#include <c10/util/Exception.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <numeric>

namespace support {

using nlohmann::json;

std::unique_ptr<Browser> Browser::start() {
  std::unique_ptr<Browser> browser(new Browser);
  std::array<int, 2> ends{};
  TORCH_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0);
  browser->socket_ = ends[0];
  const timeval patience{.tv_sec = 120};
  setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  // It reads commands from 3 and answers on 4.
  posix_spawn_file_actions_adddup2(&actions, ends[1], 3);
  posix_spawn_file_actions_adddup2(&actions, 3, 4);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  std::vector<std::string> words{"chromium", "--headless", "--remote-debugging-pipe",
                                 "--disable-gpu", "--disable-dev-shm-usage",
                                 "--disable-background-networking", "--no-proxy-server",
                                 "--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1400,1000",
                                 "--user-data-dir=" + browser->profile_.path().string(),
                                 // Its sandbox does not start as root, or in most containers.
                                 "--no-sandbox"};
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  const int error =
      posix_spawnp(&browser->process_, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  ::close(ends[1]);
  if (error != 0) return nullptr;

  const json tab = browser->call("Target.createTarget", {{"url", "about:blank"}});
  browser->session_ =
      browser->call("Target.attachToTarget", {{"targetId", tab.at("targetId")}, {"flatten", true}})
          .at("sessionId");
  for (const std::string domain : {"Page", "Runtime", "Log", "Network"})
    browser->call(domain + ".enable");
  browser->call("Emulation.setFocusEmulationEnabled", {{"enabled", true}});
  return browser;
}

Browser::~Browser() {
  ::close(socket_);  // At which it quits.
  if (process_ != 0) waitpid(process_, nullptr, 0);
}

json Browser::receive() {
  while (unread_.find('\0') == std::string::npos) {
    std::array<char, 65536> buffer{};
    const ssize_t count = recv(socket_, buffer.data(), buffer.size(), 0);
    TORCH_CHECK(count > 0, "Chromium does not answer.");
    unread_.append(buffer.data(), count);
  }
  const size_t end = unread_.find('\0');
  json message = json::parse(unread_.substr(0, end));
  unread_.erase(0, end + 1);
  const std::string event = message.value("method", "");
  loaded_ |= event == "Page.loadEventFired";
  if (event == "Runtime.exceptionThrown" || event == "Runtime.consoleAPICalled" ||
      event == "Log.entryAdded" ||
      (event == "Network.requestWillBeSent" && message["params"]["type"] != "Document")) {
    complaints_.push_back(message.dump());
  }
  return message;
}

json Browser::call(const std::string& method, const json& parameters) {
  json request{{"id", ++calls_}, {"method", method}, {"params", parameters}};
  if (!session_.empty()) request["sessionId"] = session_;
  const std::string text = request.dump() + '\0';
  TORCH_CHECK(send(socket_, text.data(), text.size(), MSG_NOSIGNAL) == std::ssize(text),
              "Chromium has quit.");
  json answer;
  while (answer = receive(), answer.value("id", 0) != calls_) {
  }
  TORCH_CHECK(answer.contains("result"), method, ": ", answer.dump());
  return answer["result"];
}

void Browser::open(const std::filesystem::path& file) {
  complaints_.clear();
  loaded_ = false;
  call("Page.navigate", {{"url", "file://" + file.string()}});
  while (!loaded_) receive();
  evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))");
}

json Browser::evaluate(const std::string& expression) {
  json answer = call("Runtime.evaluate",
                     {{"expression", expression}, {"returnByValue", true}, {"awaitPromise", true}});
  TORCH_CHECK(!answer.contains("exceptionDetails"), expression, ": ", answer["result"].dump());
  return answer["result"]["value"];
}

void Browser::mouse(const std::string& type, json parameters) {
  parameters.update({{"type", type}, {"x", x_}, {"y", y_}});
  call("Input.dispatchMouseEvent", parameters);
}

void Browser::hover(const std::string& element) {
  const json box = evaluate("(" + element + ").getBoundingClientRect().toJSON()");
  x_ = std::midpoint<double>(box.at("left"), box.at("right"));
  y_ = std::midpoint<double>(box.at("top"), box.at("bottom"));
  mouse("mouseMoved");
}

void Browser::click(const std::string& element, int times) {
  hover(element);
  for (int count = 1; count <= times; ++count) {
    mouse("mousePressed", {{"button", "left"}, {"clickCount", count}});
    mouse("mouseReleased", {{"button", "left"}, {"clickCount", count}});
  }
}

void Browser::drag(const std::string& element, double dx, double dy) {
  hover(element);
  mouse("mousePressed", {{"button", "left"}, {"clickCount", 1}});
  x_ += dx;
  y_ += dy;
  mouse("mouseMoved", {{"button", "left"}});
  mouse("mouseReleased", {{"button", "left"}, {"clickCount", 1}});
}

void Browser::scroll(const std::string& element, double dy, bool with_control) {
  hover(element);
  evaluate(
      "void (window.scrolled = new Promise((done) => addEventListener('wheel', () => done())))");
  mouse("mouseWheel", {{"deltaX", 0}, {"deltaY", dy}, {"modifiers", with_control ? 2 : 0}});
  evaluate("window.scrolled");
}

void Browser::type(const std::string& text) { call("Input.insertText", {{"text", text}}); }

void Browser::press(const std::string& key) {
  for (const char* type : {"keyDown", "keyUp"})
    call("Input.dispatchKeyEvent", {{"type", type}, {"key", key}});
}

const std::vector<std::string>& Browser::complaints() {
  evaluate("0");  // Its answer comes after all events so far.
  return complaints_;
}

}  // namespace support
