// Replaces each of aten's CUDA kernels with the CPU's, run on the same memory once the current stream has come to it.
#include <ATen/Context.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <set>

#include "streams.h"

namespace {

using at::Tensor;
using c10::IValue;
using Names = std::set<std::string_view>;

// These launch no kernel, and nor does any view.
const Names kLeftAlone{"empty",     "empty_strided", "resize_",           "set_",
                       "is_set_to", "record_stream", "_fused_sdp_choice", "_local_scalar_dense",
                       "is_pinned", "_pin_memory",   "_reshape_alias",    "_efficientzerotensor"};
// These have one kernel for all devices, which would call CUDA's or cuDNN's directly.
const Names kAlsoReplaced{"copy_", "convolution", "_convolution"};
// These take their indices from the CPU too.
const Names kIndexing{"index", "index_put_", "_index_put_impl_"};
// On a GPU the host waits for these, to read their result or its size.
const Names kWaitedFor{"nonzero", "masked_select", "equal", "_unique", "_unique2", "unique_dim", "unique_consecutive"};
// A GPU sums these in fp32, where the CPU's own half-precision code is a hundred times slower.
const Names kProducts{"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "convolution", "_convolution"};

std::string_view name_of(const c10::OperatorHandle &op) {
    std::string_view name = op.operator_name().name;
    return name.substr(name.find("::") + 2);
}

bool is_written(const c10::Argument &argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

// For `torch.cuda.set_sync_debug_mode`.
void note_that_the_host_waits() {
    if (c10::cuda::warning_state().get_sync_debug_mode() != c10::cuda::SyncDebugMode::L_DISABLED)
        c10::cuda::warn_or_error_on_sync();
}

// A CPU tensor on the same memory. If a kernel resizes it, it moves to other memory.
Tensor on_host(const Tensor &tensor) {
    c10::DataPtr data(const_cast<void *>(tensor.storage().data()), c10::kCPU);
    c10::Storage storage({}, tensor.storage().nbytes(), std::move(data), c10::GetCPUAllocator(), true);
    auto host = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                         tensor.dtype());
    host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    host._set_conj(tensor.is_conj());
    host._set_neg(tensor.is_neg());
    return host;
}

// Applies `change` to each tensor in an argument or a result.
template <typename Change>
IValue map_tensors(const IValue &value, const Change &change) {
    if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
    if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
    auto list = value.toList().copy();
    for (size_t at = 0; at < list.size(); at++) list.set(at, map_tensors(list.get(at), change));
    return list;
}

// One call of one operation.
class Launch {
public:
    Launch(const c10::OperatorHandle &op, torch::jit::Stack &stack)
        : op_(op), name_(name_of(op)), stack_(stack), first_(stack.size() - op.schema().arguments().size()) {}

    void run() {
        inspect_arguments();
        auto stream = c10::cuda::getCurrentCUDAStream(device_->index());
        {
            c10::DeviceGuard guard(*device_);
            virtual_gpu::stream_of(stream.stream()).end().wait();
        }
        for (size_t at = first_; at < stack_.size(); at++) stack_[at] = for_the_cpu(stack_[at], argument(at));
        op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
        for (const Pair &pair : pairs_)
            if (pair.is_written) write_back(pair);
        for (size_t at = first_; at < stack_.size(); at++)
            stack_[at] = map_tensors(stack_[at], [this](const Tensor &result) { return for_the_gpu(result); });
    }

private:
    struct Pair {
        Tensor given, host;
        bool is_written;
    };

    const c10::Argument &argument(size_t at) const { return op_.schema().arguments()[at - first_]; }

    void inspect_arguments() {
        std::set<at::ScalarType> dtypes;
        std::vector<c10::Device> devices;
        bool host_waits = kWaitedFor.contains(name_);
        for (size_t at = first_; at < stack_.size(); at++) {
            bool is_index = kIndexing.contains(name_) && argument(at).name() == "indices";
            if (stack_[at].isDevice() && stack_[at].toDevice().is_cuda()) devices.push_back(stack_[at].toDevice());
            map_tensors(stack_[at], [&](const Tensor &tensor) {
                dtypes.insert(tensor.scalar_type());
                host_waits |= is_index && (tensor.is_cpu() || tensor.scalar_type() == at::kBool);
                bool is_scalar = !tensor.dim() && !is_written(argument(at));
                if (tensor.is_cuda() || !(is_scalar || is_index)) devices.push_back(tensor.device());
                return tensor;
            });
        }
        for (c10::Device &device : devices) {
            if (device.is_cuda() && !device.has_index()) device.set_index(c10::cuda::current_device());
            if (device.is_cuda() && !device_) device_ = device;
        }
        TORCH_CHECK(device_, name_, " was sent to a GPU, and has no argument that is on one");
        for (c10::Device device : devices) {
            if (name_ == "copy_")
                host_waits |= device.is_cpu() && !stack_.back().toBool();
            else
                TORCH_CHECK(device == *device_, "Expected all tensors to be on the same device, but found at least two "
                            "devices, ", *device_, " and ", device, "! (in ", name_, ")");
        }
        if (host_waits) note_that_the_host_waits();
        if (kProducts.contains(name_) && dtypes.size() == 1 && c10::isReducedFloatingType(*dtypes.begin()))
            narrow_ = *dtypes.begin();
    }

    IValue for_the_cpu(const IValue &value, const c10::Argument &argument) {
        if (value.isDevice()) return c10::Device(c10::kCPU);
        if (argument.name() == "generator") return next_generator(value);
        return map_tensors(value, [&](const Tensor &given) {
            // As a real kernel's access does, this ends a storage's copy-on-write.
            if (is_written(argument)) given.storage().mutable_data();
            Tensor host = given.is_cuda() ? on_host(given) : given;
            if (narrow_) host = host.to(at::kFloat);
            pairs_.push_back({given, host, is_written(argument)});
            return host;
        });
    }

    // A draw follows from the CUDA generator's seed and offset. As on a GPU, it differs from the CPU's for that seed.
    at::Generator next_generator(const IValue &given) const {
        at::Generator source = given.isNone() ? at::globalContext().defaultGenerator(*device_) : given.toGenerator();
        TORCH_CHECK(source.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
        uint64_t offset = source.get_offset();
        source.set_offset(offset + 4);
        return at::detail::createCPUGenerator(c10::get_hash(source.current_seed(), offset));
    }

    static void write_back(const Pair &pair) {
        const auto &[given, host, is_written] = pair;
        if (given.is_cpu()) return;
        if (given.sizes() != host.sizes()) given.resize_(host.sizes());
        if (given.numel() && (given.const_data_ptr() != host.const_data_ptr() || given.strides() != host.strides()))
            on_host(given).copy_(host.clone());
    }

    Tensor for_the_gpu(const Tensor &result) const {
        for (const Pair &pair : pairs_)
            if (pair.host.is_same(result)) return pair.given;
        Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
        auto options = dense.options().device(*device_).dtype(narrow_.value_or(dense.scalar_type()));
        Tensor moved = at::empty_strided(dense.sizes(), dense.strides(), options);
        on_host(moved).copy_(dense);
        return moved;
    }

    const c10::OperatorHandle &op_;
    const std::string_view name_;
    torch::jit::Stack &stack_;
    const size_t first_;
    std::optional<c10::Device> device_;
    // The dtype of a product that is computed in fp32.
    std::optional<at::ScalarType> narrow_;
    std::vector<Pair> pairs_;
};

void run_on_the_cpu(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    at::AutoDispatchBelowADInplaceOrView no_autograd;
    Launch(op, *stack).run();
}

bool has_a_kernel_to_replace(const c10::OperatorHandle &op) {
    if (op.operator_name().getNamespace() != "aten") return false;
    if (kAlsoReplaced.contains(name_of(op))) return op.operator_name().overload_name.empty();
    if (kLeftAlone.contains(name_of(op)) || !op.hasKernelForDispatchKey(c10::DispatchKey::CUDA)) return false;
    const auto &arguments = op.schema().arguments();
    bool is_view = !arguments.empty() && arguments[0].alias_info() && !is_written(arguments[0]);
    return !is_view;
}

struct IgnoreWarnings : c10::WarningHandler {
    void process(const c10::Warning &) override {}
};

}  // namespace

extern "C" void virtual_gpu_replace_kernels() {
    // torch warns of each kernel that is replaced.
    IgnoreWarnings ignore;
    c10::WarningUtils::WarningHandlerGuard quietly(&ignore);
    auto &dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName &name : dispatcher.getAllOpNames()) {
        auto op = dispatcher.findSchema(name);
        if (!op || !has_a_kernel_to_replace(*op)) continue;
        auto kernel = c10::KernelFunction::makeFromBoxedFunction<&run_on_the_cpu>();
        // Destroying the handle would put the old kernel back.
        new c10::RegistrationHandleRAII(
            dispatcher.registerImpl(name, c10::DispatchKey::CUDA, std::move(kernel), std::nullopt, nullptr, __FILE__));
    }
}
