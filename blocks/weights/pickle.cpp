// The opcodes are those of Python's pickletools.

#include "blockgraph/blocks/weights/pickle.h"

#include <cstring>
#include <unordered_map>

#include "blockgraph/blocks/weights/safetensors_files.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

enum class Opcode : uint8_t {
  kMark = '(',
  kStop = '.',
  kPop = '0',
  kPopMark = '1',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersId = 'Q',
  kReduce = 'R',
  kBinString = 'T',
  kShortBinString = 'U',
  kBinUnicode = 'X',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kEmptyDict = '}',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kEmptyList = ']',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kEmptyTuple = ')',
  kSetItems = 'u',
  kBinFloat = 'G',
  kBinBytes = 'B',
  kShortBinBytes = 'C',
  kProto = 0x80,
  kNewObj = 0x81,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8a,
  kLong4 = 0x8b,
  kShortBinUnicode = 0x8c,
  kBinUnicode8 = 0x8d,
  kBinBytes8 = 0x8e,
  kEmptySet = 0x8f,
  kAddItems = 0x90,
  kFrozenSet = 0x91,
  kNewObjEx = 0x92,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
  kByteArray8 = 0x96,
};

}  // namespace

class Pickle::Machine {
 public:
  Machine(Pickle& pickle, const std::filesystem::path& file)
      : pickle_(pickle), file_(file), rest_(pickle.bytes_) {}

  const Object* run() {
    while (true) {
      const auto opcode = static_cast<Opcode>(number(1));
      if (opcode == Opcode::kStop) return pop();
      step(opcode);
    }
  }

 private:
  using Kind = Object::Kind;
  /// Enough for 400,000 tensors. It bounds the memory, which can be 100 times the pickle's size.
  static constexpr size_t kMaxObjects = 8'000'000;

  void require(bool condition, std::string_view cause) const {
    if (condition) return;
    safetensors::refuse(file_, fmt::format("the pickle is damaged at its byte {}: {}.",
                                           pickle_.bytes_.size() - rest_.size(), cause));
  }

  std::string_view take(uint64_t count) {
    require(count <= rest_.size(), "it ends early");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  uint64_t number(size_t bytes) {
    uint64_t value = 0;
    std::memcpy(&value, take(bytes).data(), bytes);
    return value;
  }

  std::string_view line() {
    const std::string_view text = take(std::min(rest_.find('\n'), rest_.size()));
    take(1);
    return text;
  }

  void push(Object object) {
    if (pickle_.objects_.size() == kMaxObjects)
      safetensors::refuse(file_, fmt::format("the pickle has over {} objects.", kMaxObjects));
    stack_.push_back(&pickle_.objects_.emplace_back(std::move(object)));
  }

  void push_integer(int64_t value) { push({.kind = Kind::kInteger, .integer = value}); }
  void push_text(size_t length_bytes) {
    push({.kind = Kind::kText, .text = take(number(length_bytes))});
  }

  void push_long(size_t length_bytes) {
    const std::string_view digits = take(number(length_bytes));
    if (digits.size() > sizeof(int64_t)) return push({});
    int64_t value = !digits.empty() && static_cast<int8_t>(digits.back()) < 0 ? -1 : 0;
    std::memcpy(&value, digits.data(), digits.size());
    push_integer(value);
  }

  void push_global(std::string_view module, std::string_view name) {
    constexpr size_t kLongestName = 200;
    push({.kind = Kind::kGlobal,
          .text = pickle_.names_.emplace_back(
              fmt::format("{}.{}", module.substr(0, kLongestName), name.substr(0, kLongestName)))});
  }

  Object* top() {
    require(!stack_.empty(), "its stack is empty");
    return stack_.back();
  }

  Object* pop() {
    Object* object = top();
    stack_.pop_back();
    return object;
  }

  std::vector<const Object*> pop(size_t count) {
    require(count <= stack_.size(), "its stack is too short");
    std::vector<const Object*> items(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  std::vector<const Object*> pop_to_mark() {
    require(!marks_.empty(), "a mark is missing");
    const size_t mark = marks_.back();
    marks_.pop_back();
    return pop(stack_.size() - mark);
  }

  /// The arguments of a call stay apart from what is appended to its result.
  void append(const std::vector<const Object*>& items) {
    Object* list = top();
    if (list->kind == Kind::kList)
      list->items.insert(list->items.end(), items.begin(), items.end());
  }

  void set_items(const std::vector<const Object*>& items) {
    require(items.size() % 2 == 0, "a key has no value");
    for (size_t i = 0; i < items.size(); i += 2)
      top()->entries.emplace_back(items[i], items[i + 1]);
  }

  /// No function that makes a tensor takes more arguments than are kept here.
  void call(const std::vector<const Object*>& operands) {
    constexpr size_t kMostArguments = 8;
    const std::vector<const Object*>& given = operands[1]->items;
    push({.kind = Kind::kCall,
          .text = operands[0]->text,
          .items = {given.begin(), given.begin() + static_cast<ptrdiff_t>(
                                                       std::min(given.size(), kMostArguments))}});
  }

  void recall(uint64_t index) {
    const auto found = memo_.find(index);
    require(found != memo_.end(), "it refers to an object that it has not made");
    stack_.push_back(found->second);
  }

  void step(Opcode opcode) {
    using enum Opcode;
    switch (opcode) {
      case kProto:
        return void(take(1));
      case kFrame:
        return void(take(sizeof(uint64_t)));
      case kMark:
        return marks_.push_back(stack_.size());
      case kPop:
        return void(pop());
      case kPopMark:
        return void(pop_to_mark());
      case kNone:
        return push({});
      case kBinFloat:
        take(sizeof(double));
        return push({});
      case kNewTrue:
        return push_integer(1);
      case kNewFalse:
        return push_integer(0);
      case kBinInt1:
        return push_integer(static_cast<int64_t>(number(1)));
      case kBinInt2:
        return push_integer(static_cast<int64_t>(number(2)));
      case kBinInt:
        return push_integer(static_cast<int32_t>(number(4)));
      case kLong1:
        return push_long(1);
      case kLong4:
        return push_long(4);
      case kShortBinString:
      case kShortBinBytes:
      case kShortBinUnicode:
        return push_text(1);
      case kBinString:
      case kBinBytes:
      case kBinUnicode:
        return push_text(4);
      case kBinUnicode8:
      case kBinBytes8:
      case kByteArray8:
        return push_text(sizeof(uint64_t));
      case kEmptyTuple:
      case kEmptyList:
      case kEmptySet:
        return push({.kind = Kind::kList});
      case kTuple1:
        return push({.kind = Kind::kList, .items = pop(1)});
      case kTuple2:
        return push({.kind = Kind::kList, .items = pop(2)});
      case kTuple3:
        return push({.kind = Kind::kList, .items = pop(3)});
      case kTuple:
      case kFrozenSet:
        return push({.kind = Kind::kList, .items = pop_to_mark()});
      case kEmptyDict:
        return push({.kind = Kind::kDict});
      case kAppend:
        return append(pop(1));
      case kAppends:
      case kAddItems:
        return append(pop_to_mark());
      case kSetItem:
        return set_items(pop(2));
      case kSetItems:
        return set_items(pop_to_mark());
      case kGlobal: {
        const std::string_view module = line();
        return push_global(module, line());
      }
      case kStackGlobal: {
        const std::vector<const Object*> parts = pop(2);
        return push_global(parts[0]->text, parts[1]->text);
      }
      case kReduce:
      case kNewObj:
        return call(pop(2));
      case kNewObjEx:
        return call(pop(3));
      case kBuild: {
        const Object* state = pop();
        top()->state = state;
        return;
      }
      case kBinPersId:
        return push({.kind = Kind::kPersistent, .items = pop(1)});
      case kBinPut:
        return void(memo_[number(1)] = top());
      case kLongBinPut:
        return void(memo_[number(4)] = top());
      case kMemoize:
        return void(memo_.emplace(memo_.size(), top()));
      case kBinGet:
        return recall(number(1));
      case kLongBinGet:
        return recall(number(4));
      default:
        require(false, fmt::format("the opcode {} is unknown", static_cast<int>(opcode)));
    }
  }

  Pickle& pickle_;
  const std::filesystem::path& file_;
  std::string_view rest_;
  std::vector<Object*> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<uint64_t, Object*> memo_;
};

Pickle::Pickle(std::string bytes, const std::filesystem::path& file) : bytes_(std::move(bytes)) {
  root_ = Machine(*this, file).run();
}

}  // namespace blockgraph::detail
