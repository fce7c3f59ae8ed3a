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
            std::string suffix) {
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
    if (info->nbytes() != contents[i].size()) exit(1);
    tensors.push_back(make_tensor_ptr(
        {info->sizes().begin(), info->sizes().end()}, contents[i].data(),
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
  Module module(flags.at("model_path"));
  if (module.load() != executorch::runtime::Error::Ok) return 1;
  std::string line;
  if (flags.count("input_list_path")) {
    QnnExecuTorchBackendRegister(reinterpret_cast<void*>(executorch::runtime::register_backend));
    std::string method = *module.program()->get_method_name(std::stoi(flags.at("method_index")));
    std::ifstream list(flags.at("input_list_path"));
    for (int n = 0; std::getline(list, line); ++n) {
      auto stem = flags.at("output_folder_path") + "/output_" + std::to_string(n) + "_";
      std::ofstream("inference_speed.txt") << call(module, method, split(line, ' '), stem, ".raw");
    }
    return 0;
  }
  auto once = [&] {
    auto stem = flags.at("output_file") + "-";
    return call(module, flags.at("method_name"), split(flags["inputs"], ','), stem, ".bin");
  };
  if (!flags.count("server_mode"))
    printf("Model executed successfully 1 time(s) in %f ms.\n", once());
  else
    while (std::getline(std::cin, line)) once();
}
