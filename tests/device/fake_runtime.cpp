// The fake accelerator's memory, streams, events and generators.

#include "device/fake_runtime.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bit>
#include <deque>
#include <map>
#include <mutex>

namespace fake {
namespace {

constexpr c10::DeviceIndex kCards = 2;

struct Queue {
  std::deque<std::function<void()>> work;
  size_t added = 0, done = 0;
  Queue* partner = nullptr;
};

struct Runtime {
  std::recursive_mutex mutex;
  std::map<std::pair<int, int64_t>, Queue> queues;
  /// The host memory behind each address on a card, and its size.
  std::map<const void*, std::pair<std::shared_ptr<void>, int64_t>> blocks;
  int64_t bytes = 0, peak_bytes = 0;
  std::set<std::pair<int, int64_t>> streams_used;
  int64_t host_waits = 0;
  int64_t until_failure = -1;
};

Runtime& runtime() {
  static auto* const instance = new Runtime;  // Tensors may outlive any static.
  return *instance;
}

thread_local c10::DeviceIndex current_card = 0;
thread_local std::array<int64_t, kCards> current_streams{};

c10::DeviceIndex index_of(at::Device card) {
  TORCH_CHECK(card.index() < kCards, "there is no ", card);
  return card.has_index() ? card.index() : current_card;
}

Queue& queue_of(c10::Stream stream) {
  return runtime().queues[{stream.device_index(), stream.id()}];
}

/// An event: the work that was on a stream at one moment.
struct Mark {
  Queue* queue;
  size_t end;

  static Mark of(c10::Stream stream) {
    const std::scoped_lock lock(runtime().mutex);
    return {&queue_of(stream), queue_of(stream).added};
  }

  void reach() const {
    const std::scoped_lock lock(runtime().mutex);
    const Plain plain;
    while (queue->done < end) {
      const std::function<void()> next = std::move(queue->work.front());
      queue->work.pop_front();
      ++queue->done;
      next();
      if (Queue* other = queue->partner)
        Mark{other, std::min(other->done + 1, other->added)}.reach();
    }
  }

  void wait_on_host() const {
    const std::scoped_lock lock(runtime().mutex);
    ++runtime().host_waits;
    reach();
  }
};

struct CardAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const std::scoped_lock lock(runtime().mutex);
    TORCH_CHECK_WITH(OutOfMemoryError, runtime().until_failure-- != 0, "the card is out of memory");
    const std::shared_ptr<void> host(c10::alloc_cpu(bytes + 1), c10::free_cpu);
    std::memset(host.get(), 0xFF, bytes);
    // No process has memory at an address with this bit.
    void* address = std::bit_cast<void*>(std::bit_cast<uintptr_t>(host.get()) | uintptr_t{1} << 55);
    runtime().blocks[address] = {host, bytes};
    runtime().bytes += static_cast<int64_t>(bytes);
    runtime().peak_bytes = std::max(runtime().peak_bytes, runtime().bytes);
    return {address, address, &release, {kCard, current_card}};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK(false, "a card's memory is copied by ops alone");
  }
  static void release(void* address) {
    const std::scoped_lock lock(runtime().mutex);
    runtime().bytes -= runtime().blocks.extract(address).mapped().second;
  }
};

struct Driver final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kCard; }
  c10::DeviceIndex deviceCount() const noexcept override { return kCards; }
  c10::Device getDevice() const override { return {kCard, current_card}; }
  void setDevice(c10::Device card) const override { current_card = index_of(card); }
  void uncheckedSetDevice(c10::Device card) const noexcept override {
    if (card.has_index()) current_card = card.index();
  }
  c10::Device exchangeDevice(c10::Device card) const override {
    return {kCard, std::exchange(current_card, index_of(card))};
  }

  c10::Stream getStream(c10::Device card) const override { return current_stream(card); }
  c10::Stream getDefaultStream(c10::Device card) const override { return stream(card, 0); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  void synchronizeStream(const c10::Stream& on) const override { synchronize(on); }

  void record(void** event, const c10::Stream& on, c10::DeviceIndex card,
              c10::EventFlag /*flag*/) const override {
    destroyEvent(*event, card);
    *event = new Mark(Mark::of(on));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*card*/) const noexcept override {
    delete static_cast<Mark*>(event);
  }
  void block(void* event, const c10::Stream& on) const override {
    if (event != nullptr) enqueue(on, [mark = *static_cast<Mark*>(event)] { mark.reach(); });
  }
  bool queryEvent(void* event) const override {
    const std::scoped_lock lock(runtime().mutex);
    const auto* mark = static_cast<Mark*>(event);
    return mark == nullptr || mark->queue->done >= mark->end;
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) static_cast<Mark*>(event)->wait_on_host();
  }
};

/// Like CUDA's, it is a seed and a count of draws that advances when an op is launched.
struct CardGenerator final : c10::GeneratorImpl {
  explicit CardGenerator(c10::DeviceIndex card)
      : GeneratorImpl({kCard, card}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t value) override { state = {value, 0}; }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t seed() override { return state[0]; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  void set_state(const c10::TensorImpl& saved) override {
    std::memcpy(state.data(), saved.data(), sizeof(state));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase saved = at::detail::empty_cpu({sizeof(state)}, at::kByte);
    std::memcpy(saved.mutable_data_ptr(), state.data(), sizeof(state));
    return saved.getIntrusivePtr();
  }
  CardGenerator* clone_impl() const override {
    auto* copy = new CardGenerator(device().index());
    copy->state = state;
    return copy;
  }

  std::array<uint64_t, 2> state{};
};

at::Generator& default_generator(c10::DeviceIndex card) {
  static auto* const generators =
      new std::array{at::make_generator<CardGenerator>(0), at::make_generator<CardGenerator>(1)};
  return (*generators)[card < 0 ? current_card : card];
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*card*/) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex card) const override {
    return default_generator(card);
  }
};

}  // namespace

void install() {
  c10::register_privateuse1_backend("card");
  c10::impl::registerDeviceGuard(kCard, new Driver);
  c10::SetAllocator(kCard, allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  register_kernels();
}

c10::Allocator* allocator() {
  static auto* const instance = new CardAllocator;
  return instance;
}

void seed(uint64_t seed) {
  at::manual_seed(seed);
  for (c10::DeviceIndex card = 0; card < kCards; ++card)
    default_generator(card).set_current_seed(seed);
}

uint64_t next_seed(const c10::IValue& generator, at::Device card) {
  at::Generator source =
      generator.isNone() ? default_generator(index_of(card)) : generator.toGenerator();
  TORCH_CHECK(source.device().type() == kCard, "Expected a generator of a card, but found ",
              source.device());
  const std::scoped_lock lock(source.mutex());
  auto& [base, draws] = static_cast<CardGenerator*>(source.unsafeGetGeneratorImpl())->state;
  return c10::twang_mix64(base) + draws++;
}

c10::Stream stream(at::Device card, int64_t id) {
  return c10::Stream(c10::Stream::UNSAFE, {kCard, index_of(card)}, id);
}

c10::Stream current_stream(at::Device card) {
  return stream(card, current_streams[index_of(card)]);
}

void interleave(c10::Stream first, c10::Stream second) {
  const std::scoped_lock lock(runtime().mutex);
  queue_of(first).partner = &queue_of(second);
}

void enqueue(c10::Stream stream, std::function<void()> work) {
  const std::scoped_lock lock(runtime().mutex);
  queue_of(stream).work.push_back(std::move(work));
  ++queue_of(stream).added;
}

void synchronize(c10::Stream stream) { Mark::of(stream).wait_on_host(); }

at::Tensor memory_of(const at::Tensor& tensor) {
  const Plain plain;
  if (tensor.is_cpu()) {
    const at::Tensor copy = tensor.clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
      copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    return copy;
  }
  const std::scoped_lock lock(runtime().mutex);
  const std::shared_ptr<void> host = runtime().blocks.at(tensor.storage().mutable_data()).first;
  const int64_t count = static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize());
  return at::from_blob(
             host.get(), {count}, [host](void* /*data*/) {}, at::dtype(tensor.dtype()))
      .as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

int64_t host_waits() {
  const std::scoped_lock lock(runtime().mutex);
  return runtime().host_waits;
}

int64_t bytes_in_use() {
  const std::scoped_lock lock(runtime().mutex);
  return runtime().bytes;
}

int64_t peak_bytes_of(const std::function<void()>& work) {
  runtime().peak_bytes = bytes_in_use();
  work();
  return runtime().peak_bytes;
}

void fail_allocation_after(int64_t skipped) {
  const std::scoped_lock lock(runtime().mutex);
  runtime().until_failure = skipped;
}

void note_op_on(c10::Stream stream) {
  const std::scoped_lock lock(runtime().mutex);
  runtime().streams_used.emplace(stream.device_index(), stream.id());
}

std::set<std::pair<int, int64_t>> take_streams_used() {
  const std::scoped_lock lock(runtime().mutex);
  return std::exchange(runtime().streams_used, {});
}

}  // namespace fake
