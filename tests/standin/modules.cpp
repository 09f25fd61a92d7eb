// Modules, lazy loading and kernel launches.
#include <fstream>

#include "blocks.hpp"
#include "foreign_kernels.hpp"
#include "images.hpp"
#include "streams.hpp"
#include "strictness.hpp"

namespace standin {
namespace {

struct Function {
  const Kernel* kernel;
  Context* context;
  bool loaded = false;
  int max_dynamic_shared = 48 << 10;
};

struct Module {
  std::map<std::string, CUfunction> functions;
  Context* foreign_in = nullptr;  // Set for a cubin.
};

Table<CUmodule, Module> modules("modules");
Table<CUfunction, Function> functions("functions");

std::vector<const Kernel*>& kernels() {
  static auto& registered = *new std::vector<const Kernel*>;
  return registered;
}

// PTX holds the kernels that it names. A cubin, as Triton and NVRTC make, holds any kernel that is
// asked for, which is skipped. Any other image stands for all of the product's kernels.
CUmodule load_module(const void* image) {
  Context& context = current_context();
  require(image);
  std::string_view text = static_cast<const char*>(image);
  if (text.starts_with("\177ELF"))
    return modules.add(std::make_shared<Module>(Module{{}, &context}));
  bool is_ptx = text.find(".entry ") != text.npos;
  require_loadable(image);
  auto module = std::make_shared<Module>();
  for (const Kernel* kernel : kernels()) {
    std::string name = kernel->name;
    if (is_ptx ? text.find(".entry " + name + "(") == text.npos : name.starts_with("test_")) {
      continue;
    }
    module->functions[name] = functions.add(std::make_shared<Function>(Function{kernel, &context}));
  }
  return modules.add(module);
}

// Loading a kernel waits for all the work in its context.
std::shared_ptr<Function> load(CUfunction handle) {
  auto function = functions.get(handle);
  if (!function->loaded) drain_exclusively(*function->context);
  function->loaded = true;
  return function;
}

const void* find_params(void** arguments, void** extra) {
  if (arguments) return arguments[0];
  for (; extra && *extra != CU_LAUNCH_PARAM_END; extra += 2) {
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) return extra[1];
  }
  throw CUDA_ERROR_INVALID_VALUE;
}

void launch(CUfunction handle, dim3 grid, dim3 block, unsigned shared_bytes, CUstream stream_handle,
            void** arguments, void** extra) {
  current_context();
  StreamPtr stream = use_stream(stream_handle);
  require(functions.get(handle)->context == stream->context, CUDA_ERROR_INVALID_HANDLE);
  auto function = load(handle);
  const Kernel* kernel = function->kernel;
  uint64_t threads = uint64_t(block.x) * block.y * block.z;
  require(threads > 0 && threads <= kernel->max_threads && block.z <= 64);
  require(grid.x - 1 < INT32_MAX && grid.y - 1 < 65535 && grid.z - 1 < 65535);
  require(shared_bytes <= unsigned(function->max_dynamic_shared));
  if (!kernel->run) return skip_kernel(kernel->name, stream);
  const void* params = find_params(arguments, extra);
  Launch launch{kernel, grid, block, shared_bytes,
                std::string(static_cast<const char*>(params), kernel->params_size)};
  end_launch(enqueue(stream, [launch](Context& context) { return run_kernel(launch, context); }));
}

}  // namespace

bool register_kernel(const Kernel* kernel) {
  kernels().push_back(kernel);
  return true;
}

}  // namespace standin

using namespace standin;

CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
  return api(__func__, [&] { *handle = load_module(image); });
}

CUresult cuModuleLoadFatBinary(CUmodule* handle, const void* image) {
  return api(__func__, [&] { *handle = load_module(image); });
}

CUresult cuModuleLoad(CUmodule* handle, const char* path) {
  return api(__func__, [&] {
    std::ifstream file(path);
    require(file.good(), CUDA_ERROR_FILE_NOT_FOUND);
    *handle = load_module(std::string(std::istreambuf_iterator<char>(file), {}).c_str());
  });
}

CUresult cuModuleUnload(CUmodule handle) {
  return api(__func__, [&] {
    drain_exclusively(current_context());
    auto module = modules.take(handle);
    for (auto& [name, function] : module->functions) functions.take(function);
  });
}

CUresult cuModuleGetFunctionCount(unsigned* count, CUmodule handle) {
  return api(__func__, [&] { *count = modules.get(handle)->functions.size(); });
}

CUresult cuModuleEnumerateFunctions(CUfunction* output, unsigned count, CUmodule handle) {
  return api(__func__, [&] {
    for (auto& [name, function] : modules.get(handle)->functions) {
      if (count-- == 0) break;
      *output++ = function;
    }
  });
}

CUresult cuModuleGetFunction(CUfunction* output, CUmodule handle, const char* name) {
  return api(__func__, [&] {
    auto module = modules.get(handle);
    if (module->foreign_in && !module->functions.contains(name)) {
      auto* kernel = new Kernel{strdup(name), nullptr, 0, 1024};
      module->functions[name] =
          functions.add(std::make_shared<Function>(Function{kernel, module->foreign_in}));
    }
    require(module->functions.contains(name), CUDA_ERROR_NOT_FOUND);
    load(*output = module->functions[name]);
  });
}

CUresult cuFuncGetName(const char** name, CUfunction handle) {
  return api(__func__, [&] { *name = functions.get(handle)->kernel->name; });
}

CUresult cuFuncLoad(CUfunction handle) {
  return api(__func__, [&] { load(handle); });
}

CUresult cuFuncIsLoaded(CUfunctionLoadingState* state, CUfunction handle) {
  return api(__func__, [&] {
    *state = functions.get(handle)->loaded ? CU_FUNCTION_LOADING_STATE_LOADED
                                           : CU_FUNCTION_LOADING_STATE_UNLOADED;
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction handle) {
  return api(__func__, [&] {
    auto function = load(handle);
    std::map<CUfunction_attribute, int> values{
        {CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function->kernel->max_threads},
        {CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, function->max_dynamic_shared},
        {CU_FUNC_ATTRIBUTE_PTX_VERSION, 90},
        {CU_FUNC_ATTRIBUTE_BINARY_VERSION, 90}};
    *value = values[attribute];
  });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  return api(__func__, [&] {
    auto function = load(handle);
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return;
    require(value <= device_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN));
    function->max_dynamic_shared = value;
  });
}

CUresult cuFuncSetCacheConfig(CUfunction handle, CUfunc_cache) {
  return api(__func__, [&] { load(handle); });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction handle, int threads,
                                                     size_t) {
  return api(__func__, [&] {
    load(handle);
    require(threads > 0);
    *blocks = std::min(32, 2048 / threads);
  });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void** extra) {
  return api(__func__, [&] {
    launch(handle, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream,
           arguments, extra);
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** arguments,
                          void** extra) {
  return api(__func__, [&] {
    launch(handle, {config->gridDimX, config->gridDimY, config->gridDimZ},
           {config->blockDimX, config->blockDimY, config->blockDimZ}, config->sharedMemBytes,
           config->hStream, arguments, extra);
  });
}
