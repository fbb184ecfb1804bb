#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>

namespace blockgraph::detail {

/// Lets any number of calls of a model in at once, or one lazy run of its forward, during which its
/// members may hold tensors without data. A lazy run that waits goes ahead of new calls.
class Gate {
 public:
  /// Returns the gate of a module, which all its wrappings share.
  static std::shared_ptr<Gate> of(const void* module);

  /// A thread that is inside already is let in again.
  class Shared {
   public:
    explicit Shared(Gate& gate);
    Shared(const Shared&) = delete;
    Shared& operator=(const Shared&) = delete;
    ~Shared();

   private:
    friend class Gate;
    Gate& gate_;
    const Shared* outer_;
    bool counted_;
  };

  class Alone {
   public:
    /// Throws, naming the `operation`, if this thread is inside a call of the model.
    Alone(Gate& gate, std::string_view operation);
    Alone(const Alone&) = delete;
    Alone& operator=(const Alone&) = delete;
    ~Alone();

   private:
    Gate& gate_;
  };

  bool has_waiting_calls();

 private:
  bool is_held_here() const;

  std::mutex mutex_;
  std::condition_variable changed_;
  int calls_ = 0;
  int waiting_calls_ = 0;
  /// The lazy runs that are under way or wait.
  int lazy_runs_ = 0;
  /// The thread whose lazy run is under way, if there is one.
  std::optional<std::thread::id> taker_;
};

}  // namespace blockgraph::detail
