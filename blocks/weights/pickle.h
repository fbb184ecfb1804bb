#pragma once

#include <deque>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace blockgraph::detail {

class File;

/// What a pickle describes, as plain data. Nothing that it names is looked up or called.
///
/// libtorch's own unpickler cannot serve here. It fails on the OrderedDict that every state dict
/// is and on any class that it does not know, and it reads all tensors at once.
class Pickle {
 public:
  struct Object {
    enum class Kind : uint8_t {
      /// None, a float, or anything else of no interest here.
      kOther,
      kInteger,
      kText,
      /// A class or a function, with its module and name in `text`.
      kGlobal,
      /// A tuple, a list or a set.
      kList,
      kDict,
      /// What calling the global in `text` on `items` would give. It may have `entries` too.
      kCall,
      /// Something that is stored outside the pickle, and that `items` describe.
      kPersistent,
    };
    Kind kind = Kind::kOther;
    int64_t integer = 0;
    std::string_view text;
    std::vector<const Object*> items;
    std::vector<std::pair<const Object*, const Object*>> entries;
    /// What the object's __setstate__ would get, or null.
    const Object* state = nullptr;
  };

  static constexpr int64_t kMaxBytes = 100'000'000;

  /// Throws, naming `file`, if `bytes` are no pickle of protocol 1 to 5.
  Pickle(std::string bytes, const std::filesystem::path& file);
  /// Reads the pickle that begins at `offset` in `file`, whatever follows it there.
  Pickle(const File& file, int64_t offset);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  /// Objects may be shared, and may contain themselves.
  const Object& root() const { return *root_; }
  /// Every object of the kind kPersistent, in the order in which they were pickled.
  const std::vector<const Object*>& persistent() const { return persistent_; }
  /// The number of bytes that the pickle takes.
  int64_t size() const { return size_; }

 private:
  class Machine;

  /// The pieces of the pickle and the names of its globals, which the objects' texts point into.
  std::deque<std::string> texts_;
  std::deque<Object> objects_;
  std::vector<const Object*> persistent_;
  const Object* root_ = nullptr;
  int64_t size_ = 0;
};

}  // namespace blockgraph::detail
