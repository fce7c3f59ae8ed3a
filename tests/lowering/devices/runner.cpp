// A small runner on the wheel's libraries. It takes the flags and files of executor_runner, or of
// qnn_executor_runner where --input_list_path is given.
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <chrono>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>

using namespace executorch::extension;
using Names = std::vector<std::string>;

extern "C" void QnnExecuTorchBackendRegister(void*) __attribute__((weak));
namespace executorch::runtime {
struct Backend;
Error register_backend(const Backend&);
}

Names split(const std::string& text, char separator) {
  Names parts;
  std::stringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

double call(Module& module, const std::string& method, const Names& files, std::string stem,
            std::string suffix, const Names& shapes = {}) {
  auto meta = module.method_meta(method);
  if (!meta.ok() || meta->num_inputs() != files.size()) exit(1);
  Names contents(files.size());
  std::vector<TensorPtr> tensors;
  std::vector<executorch::runtime::EValue> inputs;
  for (size_t i = 0; i < files.size(); ++i) {
    std::ifstream file(files[i], std::ios::binary);
    contents[i].reserve(64);  // on the heap, which is aligned
    contents[i].assign(std::istreambuf_iterator<char>(file), {});
    auto info = meta->input_tensor_meta(i);
    std::vector<int32_t> sizes(info->sizes().begin(), info->sizes().end());
    if (shapes.empty() && info->nbytes() != contents[i].size()) exit(1);
    for (size_t axis = 0; !shapes.empty() && axis < sizes.size(); ++axis)
      sizes[axis] = std::stoi(split(shapes[i], ',')[axis]);
    tensors.push_back(make_tensor_ptr(
        sizes, contents[i].data(),
        {info->dim_order().begin(), info->dim_order().end()}, {}, info->scalar_type()));
    inputs.emplace_back(*tensors.back());
  }
  auto start = std::chrono::steady_clock::now();
  auto outputs = module.execute(method, inputs);
  std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
  if (!outputs.ok()) exit(1);
  for (size_t i = 0; i < outputs->size(); ++i) {
    auto tensor = outputs->at(i).toTensor();
    std::ofstream(stem + std::to_string(i) + suffix, std::ios::binary)
        .write(tensor.const_data_ptr<char>(), tensor.nbytes());
  }
  return took.count();
}

int main(int count, char** arguments) {
  std::map<std::string, std::string> flags;
  for (std::string flag : Names(arguments + 1, arguments + count))
    flags[flag.substr(2, flag.find('=') - 2)] = flag.substr(flag.find('=') + 1);
  Names weights = split(flags["data_path"], '\n');
  Module module(flags.at("model_path"), weights);
  if (module.load() != executorch::runtime::Error::Ok) return 1;
  std::string line;
  if (flags.count("input_list_path")) {
    QnnExecuTorchBackendRegister(reinterpret_cast<void*>(executorch::runtime::register_backend));
    std::string method = *module.program()->get_method_name(std::stoi(flags.at("method_index")));
    std::ifstream list(flags.at("input_list_path"));
    Names shapes;
    std::ifstream listed(flags.count("output_shape_path") ? flags["input_shape_path"] : "");
    while (std::getline(listed, line)) shapes.push_back(line);
    for (int n = 0; std::getline(list, line); ++n) {
      auto stem = flags.at("output_folder_path") + "/output_" + std::to_string(n) + "_";
      auto once = [&] { return call(module, method, split(line, ' '), stem, ".raw", shapes); };
      if (flags.count("warm_up")) once();
      std::ofstream("inference_speed.txt") << once();
    }
    return 0;
  }
  auto once = [&] {
    auto stem = flags.at("output_file") + "-";
    flags.emplace("method_name", *module.program()->get_method_name(0));
    return call(module, flags.at("method_name"), split(flags["inputs"], ','), stem, ".bin");
  };
  int times = flags.count("num_executions") ? std::stoi(flags["num_executions"]) : 1;
  if (!flags.count("server_mode"))
    for (int n = 1; n <= times; ++n) printf("Iteration %d of %d: %f ms\n", n, times, once());
  else
    while (std::getline(std::cin, line)) once();
}
