// Runs a package from `c128.package` with libtorch alone: no Python, and none of this library.
//
//   run model.pt2 inputs.pt outputs.pt
//
// `inputs.pt` is a tuple of tensors from `torch.save`, on the device that the package is for.
// `outputs.pt` becomes such a tuple of the results.
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <vector>

std::vector<at::Tensor> load(const char* path) {
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file, "cannot read ", path);
  const auto saved = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
  std::vector<at::Tensor> tensors;
  for (const auto& element : saved.toTupleRef().elements()) tensors.push_back(element.toTensor());
  return tensors;
}

void save(const std::vector<at::Tensor>& tensors, const char* path) {
  const std::vector<c10::IValue> elements(tensors.begin(), tensors.end());
  const std::vector<char> bytes = torch::jit::pickle_save(c10::ivalue::Tuple::create(elements));
  std::ofstream file(path, std::ios::binary);
  TORCH_CHECK(file.write(bytes.data(), bytes.size()), "cannot write ", path);
}

int main(int count, char** arguments) {
  if (count != 4) {
    std::cerr << "usage: run model.pt2 inputs.pt outputs.pt\n";
    return 2;
  }
  try {
    torch::inductor::AOTIModelPackageLoader model(arguments[1]);
    save(model.run(load(arguments[2])), arguments[3]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
