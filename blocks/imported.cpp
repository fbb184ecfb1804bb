#include "blockgraph/blocks/imported.h"

#include <algorithm>

#include "blockgraph/blocks/imported_access.h"

namespace blockgraph {

ImportedModule::ImportedModule(std::string class_name, std::shared_ptr<detail::TrainMode> mode)
    : Module(std::move(class_name)), mode_(std::move(mode)) {}

void ImportedModule::train(bool on) {
  mode_->set(on);
  Module::train(on);
}

bool ImportedModule::is_training() const noexcept { return mode_->get(); }

void ImportedModule::to(at::Device device, at::ScalarType dtype, bool non_blocking) {
  for (const auto& child : children()) child->to(device, dtype, non_blocking);
  convert(device, dtype, non_blocking);
}

void ImportedModule::to(at::ScalarType dtype, bool non_blocking) {
  for (const auto& child : children()) child->to(dtype, non_blocking);
  convert(std::nullopt, dtype, non_blocking);
}

void ImportedModule::to(at::Device device, bool non_blocking) {
  for (const auto& child : children()) child->to(device, non_blocking);
  convert(device, std::nullopt, non_blocking);
}

void ImportedModule::convert(std::optional<at::Device> device, std::optional<at::ScalarType> dtype,
                             bool non_blocking) {
  const auto convert_one = [&](const at::Tensor& tensor) {
    const at::ScalarType own = tensor.scalar_type();
    tensor.set_data(tensor.to(device.value_or(tensor.device()),
                              tensor.is_floating_point() ? dtype.value_or(own) : own,
                              non_blocking));
  };
  std::ranges::for_each(parameters(/*recurse=*/false), convert_one);
  std::ranges::for_each(buffers(/*recurse=*/false), convert_one);
  std::ranges::for_each(constants_, convert_one);
  if (dtype) converted_to_ = dtype;
}

bool ImportedModule::is_persistent(const std::string& name) const {
  return std::ranges::count(transient_buffers_, name) == 0;
}

}  // namespace blockgraph
