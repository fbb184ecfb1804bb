// The opcodes are those of Python's pickletools.

#include "blockgraph/blocks/weights/pickle.h"

#include <charconv>
#include <cstring>
#include <span>
#include <unordered_map>
#include <utility>

#include "blockgraph/blocks/weights/safetensors_files.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

enum class Opcode : uint8_t {
  kMark = '(',
  kStop = '.',
  kPop = '0',
  kPopMark = '1',
  kInt = 'I',
  kLong = 'L',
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
  kObj = 'o',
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
  kExt1 = 0x82,
  kExt2 = 0x83,
  kExt4 = 0x84,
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
  /// The pickle is `bytes`, or else lies in `file` from `offset` on.
  Machine(Pickle& pickle, const std::filesystem::path& path, std::string_view bytes,
          const File* file = nullptr, int64_t offset = 0)
      : pickle_(pickle), path_(path), file_(file), offset_(offset), rest_(bytes) {}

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
    safetensors::refuse(
        path_, fmt::format("the pickle is damaged at its byte {}: {}.", pickle_.size_, cause));
  }

  void require_room(size_t count) const {
    if (count >= kMaxObjects)
      safetensors::refuse(path_, fmt::format("the pickle has over {} objects.", kMaxObjects));
  }

  /// Reads on in the file, until `count` bytes are at hand. Each piece is as long as all before it,
  /// so that neither a small nor a large pickle costs much more than its size.
  void fetch(uint64_t count) {
    constexpr int64_t kLeastPiece = 256;
    const int64_t done = pickle_.size_;
    const int64_t left = file_ == nullptr ? 0 : file_->size() - offset_ - done;
    require(std::cmp_less_equal(count, left), "it ends early");
    if (std::cmp_greater(count, kMaxBytes - done))
      safetensors::refuse(path_,
                          fmt::format("the pickle is over the limit of {} bytes.", kMaxBytes));
    const int64_t wanted = std::max({static_cast<int64_t>(count), done, kLeastPiece});
    rest_ = pickle_.texts_.emplace_back(
        file_->read(offset_ + done, std::min({wanted, left, kMaxBytes - done})));
  }

  std::string_view take(uint64_t count) {
    if (count > rest_.size()) fetch(count);
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    pickle_.size_ += std::ssize(taken);
    return taken;
  }

  uint64_t number(size_t bytes) {
    uint64_t value = 0;
    std::memcpy(&value, take(bytes).data(), bytes);
    return value;
  }

  std::string line() {
    std::string text;
    for (char letter = take(1)[0]; letter != '\n'; letter = take(1)[0]) text += letter;
    return text;
  }

  void push(Object object) {
    require_room(pickle_.objects_.size());
    stack_.push_back(&pickle_.objects_.emplace_back(std::move(object)));
  }

  /// One object stands for all that are of no interest, so a long list of losses costs little.
  void push_other() { stack_.push_back(other_); }

  void push_integer(int64_t value) { push({.kind = Kind::kInteger, .integer = value}); }
  void push_text(size_t length_bytes) {
    push({.kind = Kind::kText, .text = take(number(length_bytes))});
  }

  void push_long(size_t length_bytes) {
    const std::string_view digits = take(number(length_bytes));
    if (digits.size() > sizeof(int64_t)) return push_other();
    int64_t value = !digits.empty() && static_cast<int8_t>(digits.back()) < 0 ? -1 : 0;
    std::memcpy(&value, digits.data(), digits.size());
    push_integer(value);
  }

  void push_decimal() {
    const std::string digits = line();
    int64_t value = 0;
    if (std::from_chars(digits.data(), digits.data() + digits.size(), value).ec != std::errc())
      return push_other();
    push_integer(value);
  }

  void push_global(std::string_view module, std::string_view name) {
    constexpr size_t kLongestName = 200;
    push({.kind = Kind::kGlobal,
          .text = pickle_.texts_.emplace_back(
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
  void call(const Object& function, std::span<const Object* const> given) {
    constexpr size_t kMostArguments = 8;
    given = given.first(std::min(given.size(), kMostArguments));
    push({.kind = Kind::kCall, .text = function.text, .items = {given.begin(), given.end()}});
    if (function.text != "collections.OrderedDict" || given.empty()) return;
    // Python 2 pickles an OrderedDict as a call on the list of its pairs.
    require_room(copied_pairs_ += given[0]->items.size());
    for (const Object* pair : given[0]->items) {
      if (pair->items.size() == 2) set_items(pair->items);
    }
  }

  void remember(uint64_t index) {
    require_room(memo_.size());
    memo_[index] = top();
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
        require_room(marks_.size());
        return marks_.push_back(stack_.size());
      case kPop:
        return void(pop());
      case kPopMark:
        return void(pop_to_mark());
      case kNone:
        return push_other();
      case kBinFloat:
        take(sizeof(double));
        return push_other();
      case kExt1:
        take(1);
        return push_other();
      case kExt2:
        take(2);
        return push_other();
      case kExt4:
        take(4);
        return push_other();
      case kInt:
      case kLong:
        return push_decimal();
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
        const std::string module = line();
        return push_global(module, line());
      }
      case kStackGlobal: {
        const std::vector<const Object*> parts = pop(2);
        return push_global(parts[0]->text, parts[1]->text);
      }
      case kReduce:
      case kNewObj:
      case kNewObjEx: {
        const std::vector<const Object*> operands = pop(opcode == kNewObjEx ? 3 : 2);
        return call(*operands[0], operands[1]->items);
      }
      case kObj: {
        const std::vector<const Object*> operands = pop_to_mark();
        require(!operands.empty(), "an object has no class");
        return call(*operands[0], std::span(operands).subspan(1));
      }
      case kBuild: {
        const Object* state = pop();
        top()->state = state;
        return;
      }
      case kBinPersId:
        push({.kind = Kind::kPersistent, .items = pop(1)});
        return pickle_.persistent_.push_back(top());
      case kBinPut:
        return remember(number(1));
      case kLongBinPut:
        return remember(number(4));
      case kMemoize:
        return remember(memo_.size());
      case kBinGet:
        return recall(number(1));
      case kLongBinGet:
        return recall(number(4));
      default:
        require(false, fmt::format("the opcode {} is unknown", static_cast<int>(opcode)));
    }
  }

  Pickle& pickle_;
  const std::filesystem::path& path_;
  const File* file_;
  int64_t offset_;
  std::string_view rest_;
  Object* other_ = &pickle_.objects_.emplace_back();
  size_t copied_pairs_ = 0;
  std::vector<Object*> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<uint64_t, Object*> memo_;
};

Pickle::Pickle(std::string bytes, const std::filesystem::path& file) {
  root_ = Machine(*this, file, texts_.emplace_back(std::move(bytes))).run();
}

Pickle::Pickle(const File& file, int64_t offset) {
  root_ = Machine(*this, file.path(), {}, &file, offset).run();
}

}  // namespace blockgraph::detail
