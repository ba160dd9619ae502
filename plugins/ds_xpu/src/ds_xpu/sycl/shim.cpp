// A C interface to the SYCL runtime that torch has loaded. It is host code, so g++ can build it.
// Each function returns null, or a message that lasts until this thread's next call.
#include <fstream>
#include <string>
#include <sycl/sycl.hpp>

namespace experimental = sycl::ext::oneapi::experimental;
using Bundle = sycl::kernel_bundle<sycl::bundle_state::executable>;

template <typename Work> static const char *reporting(Work work) {
    static thread_local std::string message;
    try {
        work();
        return nullptr;
    } catch (const std::exception &error) {
        message = error.what();
        return message.c_str();
    }
}

extern "C" const char *ds_compile(sycl::queue *queue, const char *source, const char *path) {
    return reporting([&] {
        auto unbuilt = experimental::create_kernel_bundle_from_source(
            queue->get_context(), experimental::source_language::sycl, std::string(source));
        // SYCL's headers take seconds to parse, so they are precompiled once in a process.
        std::vector<std::string> flags{"-ffp-model=precise", "-fsycl-device-code-split=off", "--auto-pch"};
        experimental::properties options{experimental::build_options{flags}};
        Bundle built = experimental::build(unbuilt, {queue->get_device()}, options);
        if (built.end() - built.begin() != 1) throw std::runtime_error("expected one SPIR-V image");
        auto spirv = built.begin()->ext_oneapi_get_backend_content();
        std::ofstream file(path, std::ios::binary);
        file.exceptions(std::ios::failbit | std::ios::badbit);
        file.write(reinterpret_cast<const char *>(spirv.data()), spirv.size());
        file.close();
    });
}

extern "C" const char *ds_load(sycl::queue *queue, const std::byte *spirv, size_t size,
                               const char *name, sycl::kernel **kernel) {
    return reporting([&] {
        auto unbuilt = experimental::create_kernel_bundle_from_source(
            queue->get_context(), experimental::source_language::spirv,
            std::vector<std::byte>(spirv, spirv + size));
        Bundle built = experimental::build(unbuilt, {queue->get_device()});
        *kernel = new sycl::kernel(built.ext_oneapi_get_kernel(std::string(name)));  // never freed
    });
}

extern "C" const char *ds_launch(sycl::queue *queue, sycl::kernel *kernel, size_t groups,
                                 size_t group_size, size_t local_floats, const void *arguments, size_t size) {
    return reporting([&] {
        queue->submit([&](sycl::handler &handler) {
            handler.set_arg(0, experimental::raw_kernel_arg(arguments, size));
            if (local_floats) {
                experimental::work_group_memory<float[]> local(local_floats, handler);
                handler.set_arg(1, local);
            }
            handler.parallel_for(sycl::nd_range<1>(groups * group_size, group_size), *kernel);
        });
    });
}
