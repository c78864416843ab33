// What dpctl lacks: compiling SYCL source, and launching its kernels. Each function gives null, or an error's text.
#include <sycl/sycl.hpp>

namespace extension = sycl::ext::oneapi::experimental;

template <typename Work> static const char* attempt(Work work) {
  static thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

// The bundle and its kernels live as long as the process.
extern "C" const char* build(sycl::queue* queue, const char* source, int flag_count, const char** flags, int count,
                             const char** names, sycl::kernel** kernels) {
  return attempt([&] {
    auto text = extension::create_kernel_bundle_from_source(queue->get_context(), extension::source_language::sycl,
                                                            std::string(source));
    extension::properties options{extension::build_options{std::vector<std::string>(flags, flags + flag_count)}};
    auto* bundle = new auto(extension::build(text, {queue->get_device()}, options));
    for (int at = 0; at < count; at++) kernels[at] = new sycl::kernel(bundle->ext_oneapi_get_kernel(names[at]));
  });
}

// The first words are pointers, and the rest are sizes. It waits for the kernel.
extern "C" const char* launch(sycl::queue* queue, sycl::kernel* kernel, size_t blocks, size_t lanes,
                              const long long* words, int pointers, int count) {
  return attempt([&] {
    queue->submit([&](sycl::handler& handler) {
      for (int at = 0; at < pointers; at++) handler.set_arg(at, reinterpret_cast<void*>(words[at]));
      for (int at = pointers; at < count; at++) handler.set_arg(at, words[at]);
      handler.parallel_for(sycl::nd_range<1>(blocks * lanes, lanes), *kernel);
    }).wait_and_throw();
  });
}
