// Modules with ordinary C++ state. These tests run three times: under glibc's malloc, under
// jemalloc, and with process_vm_readv denied. BLOCKGRAPH_TEST_SIGHT says which.

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <deque>
#include <future>
#include <list>
#include <random>
#include <set>
#include <shared_mutex>

#include "support/logs.h"

namespace ordinary_state_test {

using support::logged_by;
using support::same_bits;
using testing::HasSubstr;

std::string_view sight() {
  const char* value = std::getenv("BLOCKGRAPH_TEST_SIGHT");  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "glibc";
}

/// As a container's sandbox does.
void deny_reading_memory() {
  std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{rules.size(), rules.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

struct Sight : testing::Environment {
  void SetUp() override {
    if (sight() == "denied") deny_reading_memory();
    const std::string log = logged_by([] { bg::wrap(nn::ReLU()).trace(torch::ones(1)); });
    if (sight() == "glibc") {
      EXPECT_EQ(log, "");
    } else {
      EXPECT_THAT(log, HasSubstr(sight() == "denied" ? "process_vm_readv" : "allocator"));
    }
  }
};
const testing::Environment* const kSight = testing::AddGlobalTestEnvironment(new Sight);

/// Its buffer counts the calls, so that a call which has only half happened shows.
struct Base : nn::Module {
  virtual Tensor step(const Tensor& x) = 0;
  Tensor forward(const Tensor& x) { return (step(x) * w).sin() * calls.add_(1).clone(); }
  Tensor w = register_parameter("w", torch::ones(2));
  Tensor calls = register_buffer("calls", torch::zeros(1));
};

template <class State>
struct With : Base {
  With(State first, Tensor (*body)(State&, const Tensor&)) : state(std::move(first)), body(body) {}
  Tensor step(const Tensor& x) override { return body(state, x); }
  State state;
  Tensor (*body)(State&, const Tensor&);
};

struct Row {
  const char* name;
  std::function<std::shared_ptr<Base>()> make;
};

#define ROW(first, ...)                                                     \
  Row {                                                                     \
    #first " " #__VA_ARGS__, []() -> std::shared_ptr<Base> {                \
      using State = decltype(first);                                        \
      return std::make_shared<With<State>>(                                 \
          first, [](State& s, const Tensor& x) -> Tensor { __VA_ARGS__; }); \
    }                                                                       \
  }

struct Cache {
  Tensor keys = torch::zeros(2);
  int64_t length = 0;
  Tensor add(const Tensor& x) {
    keys = torch::cat({keys, x.detach()});
    return x * keys.sum() / ++length;
  }
};

struct Masks {
  std::map<int64_t, Tensor> by_size;
  bool scaled = false;
  Tensor gain = torch::ones(2);
};

Tensor summed(const auto& tensors) {
  return torch::stack(std::vector(tensors.begin(), tensors.end())).sum(0);
}
double count_of(const auto& container) { return static_cast<double>(container.size()); }

using Numbers = std::map<int, double>;
using Named = std::unordered_map<std::string, Tensor>;
using Pair = std::pair<int, double>;
using Either = std::variant<int, Tensor>;
using Three = std::array<float, 3>;

std::vector<Row> table() {
  return {
    ROW(0, return x * ++s), ROW(1.0, return x * (s *= 0.5)),
        ROW(true, return std::exchange(s, false) ? x : -x),
        ROW(Pair(0, 1), return x * ++s.first + (s.second *= 2)),
        ROW(Three(), return x * (s[1] += 1)),
        ROW(std::mt19937(1), return x * static_cast<int>(s() % 7)),
        ROW(std::string("a"), return x * count_of(s += "a longer text than fits inside")),
        ROW(std::optional<double>(), return x * *(s = s.value_or(1) + 1)),
        ROW(std::vector<int64_t>(1), return x * double(++s[0])),
        ROW(std::vector<float>(3), return x * ++s[2]),
        ROW(std::vector<float>(1), s.push_back(2); return x * count_of(s)),
        ROW(std::vector<bool>(3), s[1].flip(); return s[1] ? x : -x),
        ROW(std::vector(1, std::vector(1, 1)), return x * ++s[0][0]),
        ROW(Numbers({{1, 1}}), return x * (s[1] += 1)),
        ROW(std::set<size_t>(), s.insert(s.size()); return x * count_of(s)),
        ROW(std::deque<int>(), s.push_back(1); return x * count_of(s)),
        ROW(std::list<int>(), s.push_front(1); return x * count_of(s)),
        ROW(std::make_shared<int>(), return x * ++*s), ROW(torch::zeros(2), return s = s + x),
        ROW(torch::zeros(2), return s.add_(x).clone()),
        ROW(Tensor(), if (!s.defined()) s = x * 2; return x + s),
        ROW(std::optional<Tensor>(), s = s ? *s + x : x; return *s),
        ROW(Either(0), s = s.index() == 0 ? x : std::get<1>(s) * x; return std::get<1>(s)),
        ROW(std::vector<Tensor>(), s.push_back(x); return summed(s)),
        ROW(std::deque<Tensor>(), s.push_back(x * 2); return summed(s)),
        ROW(std::list<Tensor>(), s.push_back(x * 2); return summed(s)),
        ROW(Named({{"h", torch::ones(2)}}), return s["h"] = s["h"] + x),
        ROW(Cache(), return s.add(x)), ROW(std::vector<Cache>(2), return s[0].add(s[1].add(x))),
        ROW(std::make_shared<Cache>(), return s->add(x)),
        ROW(std::make_unique<Cache>(), return s->add(x)),
        ROW(Masks(), if (!s.by_size.contains(2)) s.by_size[2] = torch::ones(2);
            if (!std::exchange(s.scaled, true)) s.gain *= 5; return x * s.gain * s.by_size[2]),
  };
}

Tensor input(int call) { return torch::tensor({0.5F, 1.F}) + call; }

/// The results of the calls from `first` to 3, with the gradient of each.
std::vector<Tensor> observe(Base& model, const std::function<Tensor(Tensor)>& forward,
                            int first = 0) {
  std::vector<Tensor> seen;
  for (int call = first; call < 4; ++call) {
    seen.push_back(forward(input(call)));
    seen.push_back(torch::autograd::grad({seen.back().sum()}, {model.w})[0]);
  }
  return seen;
}

/// Those of an eager model that has had `before` calls.
std::vector<Tensor> eager_results(const Row& row, int before) {
  const auto model = row.make();
  for (int call = 0; call < before; ++call) model->forward(input(0));
  return observe(*model, [&](const Tensor& x) { return model->forward(x); });
}

TEST(OrdinaryState, CallsOfTheNetEqualEager) {
  for (const Row& row : table()) {
    for (const bool checkpointed : {false, true}) {
      const auto model = row.make();
      const auto net = bg::wrap(model);
      net.config().activation_checkpointing(checkpointed);
      EXPECT_TRUE(same_bits(observe(*model, net), eager_results(row, 0))) << row.name;
    }
  }
}

TEST(OrdinaryState, ATraceCountsAsNoCallOrWarnsAndCountsAsOne) {
  int undone = 0;
  for (const Row& row : table()) {
    SCOPED_TRACE(row.name);
    for (const std::string_view then : {"eager", "plain", "edited"}) {
      const auto model = row.make();
      std::optional<bg::Traced<Tensor>> traced;
      const bool counts = logged_by([&] {
                            traced = bg::wrap(model).trace(input(0));
                          }).find("counts as a call") != std::string::npos;
      undone += int{!counts};
      if (then == "edited") traced = traced->transform([](bg::GraphEditor&) {});
      const auto forward = [&](const Tensor& x) {
        return then == "eager" ? model->forward(x) : (*traced)(x);
      };
      EXPECT_TRUE(same_bits(observe(*model, forward), eager_results(row, counts ? 1 : 0))) << then;
    }
  }
  if (sight() == "glibc") {
    EXPECT_GE(undone, 3 * 12);
  }
}

TEST(OrdinaryState, AfterATraceOnLazyInputsWhatIsMissingThrows) {
  for (const Row& row : table()) {
    SCOPED_TRACE(row.name);
    const auto model = row.make();
    const bool counts = logged_by([&] {
                          bg::wrap(model).trace(bg::lazy_tensor({2}));
                        }).find("counts as a call") != std::string::npos;
    try {
      EXPECT_TRUE(same_bits(observe(*model, [&](const Tensor& x) { return model->forward(x); }),
                            eager_results(row, counts ? 1 : 0)));
    } catch (const c10::Error& error) {
      EXPECT_TRUE(counts);
      EXPECT_THAT(error.what(), HasSubstr("could not compute"));
    }
  }
}

TEST(OrdinaryState, PipelinesEqualEagerAccumulation) {
  const Tensor x = torch::cat({input(0), input(1), input(2), input(3)});
  for (const int stages : {1, 2}) {
    const auto loss = [&](Base& m, const Tensor& part) {
      const Tensor result = m.forward(part);
      const bg::ScopeGuard last("last", bg::BlockConfig().stage_id(stages - 1));
      return result.mean();
    };
    for (const Row& row : table()) {
      const auto pipeline =
          bg::wrap(row.make()).pipeline(loss, {.micro_batches = 4, .workers = stages});
      const std::vector<Tensor> eager = eager_results(row, 0);
      EXPECT_NO_THROW(EXPECT_TRUE(pipeline.step(x).allclose(
                          (eager[0] + eager[2] + eager[4] + eager[6]).mean() / 4))
                      << row.name)
          << row.name;
    }
  }
}

struct Calibrating : nn::Module {
  Tensor forward(const Tensor& x) {
    if (seen.insert(x.size(0)).second) scale.copy_(x.mean(0));
    return norm(x * scale);
  }
  std::set<int64_t> seen;
  Tensor scale = register_buffer("scale", torch::full({2}, 3.0));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(2));
};

TEST(OrdinaryState, AWriteThatCannotBeComputedLosesNoData) {
  const auto model = std::make_shared<Calibrating>();
  const auto net = bg::wrap(model);
  const auto before = support::state_of(*model);
  EXPECT_THAT(logged_by([&] { net.trace(bg::lazy_tensor({4, 2})); }),
              HasSubstr("counts as a call"));
  EXPECT_THAT([&] { model->forward(torch::ones({4, 2})); },
              testing::ThrowsMessage<c10::Error>(HasSubstr("was to write to scale")));
  bg::materialize(net);
  EXPECT_TRUE(same_bits(before, support::state_of(*model)));
}

template <class Mutex>
struct Locking : nn::Module {
  Tensor forward(const Tensor& x) {
    started.test_and_set();
    started.notify_all();
    const std::scoped_lock lock(mutex);
    return x * 2;
  }
  static inline std::atomic_flag started;
  Mutex mutex;
};

template <class Mutex, class Lock>
void expect_unlocked_after_trace() {
  const auto model = std::make_shared<Locking<Mutex>>();
  model->started.clear();
  Lock held(model->mutex);
  auto tracing = std::async(std::launch::async, [&] { return bg::wrap(model).trace(input(0)); });
  model->started.wait(false);
  held.unlock();
  const bg::Traced<Tensor> traced = tracing.get();
  ASSERT_TRUE(model->mutex.try_lock());
  model->mutex.unlock();
  EXPECT_TRUE(same_bits(traced(input(1)), input(1) * 2));
}

TEST(OrdinaryState, ATraceLeavesNoMutexLockedThatAnotherThreadHeld) {
  logged_by([] {
    expect_unlocked_after_trace<std::mutex, std::unique_lock<std::mutex>>();
    expect_unlocked_after_trace<std::recursive_mutex, std::unique_lock<std::recursive_mutex>>();
    expect_unlocked_after_trace<std::shared_mutex, std::unique_lock<std::shared_mutex>>();
    expect_unlocked_after_trace<std::shared_mutex, std::shared_lock<std::shared_mutex>>();
  });
}

struct Counted : nn::Module {
  Tensor forward(const Tensor& x) const {
    if (bg::is_lazy_mode()) meanwhile();
    return x * 2;
  }
  std::atomic<int64_t> requests = 0;
  static inline std::function<void()> meanwhile;
};

TEST(OrdinaryState, ATraceUndoesNothingOnceAnotherThreadHasComeToCall) {
  const auto model = std::make_shared<Counted>();
  const auto net = bg::wrap(model);
  std::future<Tensor> call;
  Counted::meanwhile = [&] {
    call = std::async(std::launch::async, [&] { return ++model->requests, net(input(0)); });
    while (model->requests == 0) std::this_thread::yield();
    call.wait_for(std::chrono::milliseconds(200));
  };
  EXPECT_THAT(logged_by([&] { net.trace(input(0)); }), HasSubstr("counts as a call"));
  call.get();
  EXPECT_EQ(model->requests, 1);
}

}  // namespace ordinary_state_test
