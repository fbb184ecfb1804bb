#include "blockgraph/blocks/weights/torch_archive.h"

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>
#include <caffe2/serialize/inline_container.h>

#include <algorithm>
#include <set>

#include "blockgraph/blocks/weights/pickle.h"
#include "blockgraph/blocks/weights/safetensors_files.h"
#include "blockgraph/scope/platform/files.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using safetensors::quote;
using safetensors::refuse;
using Object = Pickle::Object;

constexpr size_t kMaxPickleBytes = 100'000'000;

class FileReader : public caffe2::serialize::ReadAdapterInterface {
 public:
  explicit FileReader(std::shared_ptr<const File> file) : file_(std::move(file)) {}
  size_t size() const override { return file_->size(); }
  size_t read(uint64_t position, void* data, size_t bytes, const char* /*what*/) const override {
    if (position > size() || bytes > size() - position) return 0;
    file_->read(static_cast<int64_t>(position), data, static_cast<int64_t>(bytes));
    return bytes;
  }

 private:
  std::shared_ptr<const File> file_;
};

/// The dtype of a class of storages, such as torch.FloatStorage, or of a name such as torch.uint16.
std::optional<at::ScalarType> dtype_named(std::string_view name) {
  for (const at::ScalarType type : {at::kBool,
                                    at::kByte,
                                    at::kChar,
                                    at::kShort,
                                    at::kInt,
                                    at::kLong,
                                    at::kUInt16,
                                    at::kUInt32,
                                    at::kUInt64,
                                    at::kHalf,
                                    at::kBFloat16,
                                    at::kFloat,
                                    at::kDouble,
                                    at::kComplexFloat,
                                    at::kComplexDouble,
                                    at::kFloat8_e4m3fn,
                                    at::kFloat8_e4m3fnuz,
                                    at::kFloat8_e5m2,
                                    at::kFloat8_e5m2fnuz,
                                    at::kFloat8_e8m0fnu}) {
    if (name == fmt::format("torch.{}Storage", c10::toString(type)) ||
        name == fmt::format("torch.{}", c10::getDtypeNames(type).first))
      return type;
  }
  return std::nullopt;
}

bool has_entry(const Object& dict, std::string_view key) {
  return std::ranges::any_of(dict.entries,
                             [&](const auto& entry) { return entry.first->text == key; });
}

/// The tensor in a Parameter, or the list or dict to which libtorch has added its type.
const Object& unwrapped(const Object* wrapper) {
  const Object& object = *wrapper;
  const bool wraps = object.text.starts_with("torch._utils._rebuild_parameter") ||
                     object.text == "torch.jit._pickle.restore_type_tag" ||
                     object.text == "torch.jit._pickle.build_tensorlist";
  return object.kind == Object::Kind::kCall && wraps && !object.items.empty() ? *object.items[0]
                                                                              : object;
}

bool is_tensor(const Object& object) {
  return object.kind == Object::Kind::kCall && (object.text.starts_with("torch._utils._rebuild_") ||
                                                object.text.starts_with("torch._tensor._rebuild_"));
}

}  // namespace

class TorchArchive::Walk {
 public:
  explicit Walk(TorchArchive& archive) : archive_(archive) {}

  void run(const Object& root) {
    visit(root, "", "", 0);
    if (!whole_model_ || !archive_.state_dicts_.empty()) return;
    refuse(archive_.path_,
           fmt::format("this holds a whole pickled model, which only Python can open. If you trust "
                       "the file, convert it there with: torch.save(torch.load(FILE, "
                       "weights_only=False){}.state_dict(), \"weights.pt\")",
                       *whole_model_));
  }

 private:
  using Kind = Object::Kind;
  static constexpr int kMaxDepth = 100;
  /// Objects may be shared, so a small pickle can describe a huge tree.
  static constexpr size_t kMaxKeyBytes = 500'000'000;

  /// `subscripts` is the way to the object in Python, such as ["model"].
  void visit(const Object& given, const std::string& key, const std::string& subscripts,
             int depth) {
    const Object& object = unwrapped(&given);
    key_bytes_ += key.size() + sizeof(Object);
    if (depth > kMaxDepth || key_bytes_ > kMaxKeyBytes)
      refuse(archive_.path_,
             fmt::format("the pickle is nested over {} deep, or has too many parts.", kMaxDepth));
    if (is_tensor(object)) return add_tensor(object, key);
    if (object.state != nullptr && object.text.starts_with("__torch__.")) {
      // A module of libtorch, whose keys are paths in one model.
      for (const auto& [name, value] : object.state->entries)
        visit(*value, join_path(key, name->text), subscripts, depth + 1);
      return;
    }
    if (object.state != nullptr && has_entry(*object.state, "_modules") && !whole_model_)
      whole_model_ = subscripts;
    if (has_entry(object, "param_groups")) return;
    for (size_t i = 0; object.kind == Kind::kList && i < object.items.size(); ++i) {
      const Object& item = *object.items[i];
      ++key_bytes_;
      if (item.kind >= Kind::kList)
        visit(item, join_path(key, std::to_string(i)), fmt::format("{}[{}]", subscripts, i),
              depth + 1);
    }
    for (const auto& [name, value] : object.entries) {
      const bool text = name->kind == Kind::kText;
      const std::string part = text ? std::string(name->text) : std::to_string(name->integer);
      visit(*value, join_path(key, part),
            text ? fmt::format("{}[{:?}]", subscripts, part)
                 : fmt::format("{}[{}]", subscripts, part),
            depth + 1);
    }
    const auto names_tensor = [](const auto& entry) {
      return entry.first->kind == Kind::kText &&
             (is_tensor(unwrapped(entry.second)) || entry.first->text.ends_with("_extra_state"));
    };
    if (depth > 0 && !object.entries.empty() && std::ranges::all_of(object.entries, names_tensor))
      archive_.state_dicts_.push_back(key + '.');
  }

  void require(bool condition, const std::string& key, std::string_view cause) const {
    if (!condition) refuse(archive_.path_, fmt::format("tensor {} {}.", quote(key), cause));
  }

  std::vector<int64_t> counts_in(const Object& list, const std::string& key) const {
    constexpr size_t kMaxDimensions = 64;
    require(list.items.size() <= kMaxDimensions, key, "has too many dimensions");
    std::vector<int64_t> counts;
    for (const Object* item : list.items) {
      require(item->kind == Kind::kInteger && item->integer >= 0, key, "has a damaged shape");
      counts.push_back(item->integer);
    }
    return counts;
  }

  /// The arguments are a storage, an offset, sizes, strides, two that concern autograd, and then
  /// a dtype in the third version, and the marks of a conjugate or negated view.
  void add_tensor(const Object& call, const std::string& key) {
    const bool has_dtype = call.text == "torch._utils._rebuild_tensor_v3";
    const size_t count = has_dtype ? 7 : 6;
    const auto& arguments = call.items;
    StoredTensor stored{.key = key, .file = archive_.path_};
    View view;
    const bool plain = (has_dtype || call.text == "torch._utils._rebuild_tensor_v2") &&
                       arguments.size() >= count &&
                       (arguments.size() == count || unwrapped(arguments[count]).entries.empty());
    if (plain) {
      const Object& storage = *arguments[0];
      require(storage.kind == Kind::kPersistent && storage.items[0]->items.size() > 2, key,
              "has no storage");
      const auto& description = storage.items[0]->items;
      stored.dtype = dtype_named((has_dtype ? arguments[6] : description[1])->text)
                         .value_or(at::ScalarType::Undefined);
      stored.sizes = counts_in(*arguments[2], key);
      view = {.record = fmt::format("data/{}", description[2]->text),
              .offset = arguments[1]->integer,
              .strides = counts_in(*arguments[3], key)};
    }
    if (stored.dtype != at::ScalarType::Undefined) place(stored, view);
    require(archive_.views_.emplace(key, std::move(view)).second, key, "occurs twice");
    archive_.tensors_.push_back(std::move(stored));
  }

  /// Checks that the tensor lies within its record.
  void place(StoredTensor& stored, View& view) const {
    const std::string& key = stored.key;
    require(archive_.zip_->hasRecord(view.record), key, "has no data in the archive");
    require(view.strides.size() == stored.sizes.size() && view.offset >= 0, key,
            "has a damaged shape");
    view.record_bytes = static_cast<int64_t>(archive_.zip_->getRecordSize(view.record));
    stored.offset = static_cast<int64_t>(archive_.zip_->getRecordOffset(view.record));
    const auto element = static_cast<int64_t>(c10::elementSize(stored.dtype));
    stored.bytes = element;
    int64_t last = view.offset;
    for (size_t i = 0; i < stored.sizes.size(); ++i) {
      int64_t reach = 0;
      require(!c10::mul_overflows(stored.bytes, stored.sizes[i], &stored.bytes) &&
                  !c10::mul_overflows(stored.sizes[i] - 1, view.strides[i], &reach) &&
                  !c10::add_overflows(last, reach, &last),
              key, "has a size that overflows");
    }
    require(stored.bytes == 0 || last < view.record_bytes / element, key,
            "reaches past the end of its storage");
  }

  TorchArchive& archive_;
  std::optional<std::string> whole_model_;
  size_t key_bytes_ = 0;
};

TorchArchive::TorchArchive(const std::shared_ptr<const File>& file) : path_(file->path()) {
  const auto text_of = [&](const std::string& record) {
    std::string text(zip_->getRecordSize(record), '\0');
    zip_->getRecord(record, text.data(), text.size());
    return text;
  };
  try {
    zip_ = std::make_unique<caffe2::serialize::PyTorchStreamReader>(
        std::make_shared<FileReader>(file));
    if (zip_->getRecordSize("data.pkl") > kMaxPickleBytes)
      refuse(path_, fmt::format("the pickle is over the limit of {} bytes.", kMaxPickleBytes));
    if (zip_->hasRecord("byteorder") &&
        zip_->getRecordSize("byteorder") != std::string_view("little").size())
      refuse(path_, "this was saved on a big-endian machine. Load and save it again in Python.");
    Walk(*this).run(Pickle(text_of("data.pkl"), path_).root());
  } catch (const Error&) {
    throw;
  } catch (const c10::Error& error) {
    refuse(path_,
           fmt::format("this zip archive is cut short, or is none that torch.save wrote: {:.200}",
                       message_of(error)));
  }
  std::ranges::stable_sort(tensors_, {}, &StoredTensor::offset);
}

TorchArchive::~TorchArchive() = default;

at::Tensor TorchArchive::read(const StoredTensor& stored) const {
  if (stored.bytes == 0) return at::empty(stored.sizes, stored.dtype);
  const View& view = views_.at(stored.key);
  const std::scoped_lock lock(mutex_);
  if (shared_.first != view.record) {
    shared_ = {};
    const at::Tensor bytes = at::empty({view.record_bytes}, at::kByte);
    try {
      zip_->getRecord(view.record, bytes.mutable_data_ptr(), bytes.nbytes());
    } catch (const c10::Error& error) {
      refuse(path_, fmt::format("the data of {} is damaged: {:.200}", quote(stored.key),
                                message_of(error)));
    }
    shared_ = {view.record, bytes};
  }
  const auto element = static_cast<int64_t>(c10::elementSize(stored.dtype));
  const at::Tensor tensor = shared_.second.narrow(0, 0, view.record_bytes / element * element)
                                .view(stored.dtype)
                                .as_strided(stored.sizes, view.strides, view.offset);
  if (stored.bytes != view.record_bytes || !tensor.is_contiguous())
    return tensor.clone(at::MemoryFormat::Contiguous);
  shared_ = {};
  return tensor.variable_data();
}

}  // namespace blockgraph::detail
