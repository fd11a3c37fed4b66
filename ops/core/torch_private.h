// All that we use of torch and that torch keeps private, and what differs between its versions.
// Each name has a test of its own. What is only declared here is exported for those tests alone.
#pragma once

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/ScalarOps.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/TypeProperties.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <crosslane/export.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>

// Its header cannot share a translation unit with functorch's, so its user includes that.
namespace torch::autograd {
struct TORCH_API AccumulateGrad;
}  // namespace torch::autograd

// The dispatch keys that we borrow, as TORCH_LIBRARY_IMPL takes them.
#define CROSSLANE_RANDOM_SCOPE_KEY DeferredInit
#define CROSSLANE_OBSERVER_KEY TESTING_ONLY_GenericMode
#define CROSSLANE_KERNEL_OBSERVER_KEY TESTING_ONLY_GenericWrapper

namespace crosslane {

/// The key of `RandomScope::run_op`. PyTorch itself registers nothing there.
constexpr c10::DispatchKey kRandomScopeKey = c10::DispatchKey::CROSSLANE_RANDOM_SCOPE_KEY;
/// The key on which `Observer::see_call` is the fallback. It lies above vmap, autocast and
/// autograd, so ops arrive as the body called them.
constexpr c10::DispatchKey kObserverKey = c10::DispatchKey::CROSSLANE_OBSERVER_KEY;
/// The key on which `Observer::see_kernel` is the fallback. It lies next below that one.
constexpr c10::DispatchKey kKernelObserverKey = c10::DispatchKey::CROSSLANE_KERNEL_OBSERVER_KEY;

/// Nodes are held by shared_ptr in older versions, and by intrusive_ptr in newer ones.
using NodePtr = decltype(torch::autograd::Edge::function);

template <typename T, typename... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) {
    return c10::make_intrusive<T>(std::forward<Arguments>(arguments)...);
  } else {
    return std::shared_ptr<T>(new T(std::forward<Arguments>(arguments)...),
                              [](T* unused) { deleteNode(unused); });
  }
}

/// Makes a new node with these edges the grad_fn of `result`.
template <typename NodeType>
void attach_node(const at::Tensor& result, torch::autograd::edge_list edges) {
  const auto node = make_node<NodeType>(std::move(edges));
  torch::autograd::set_history(result, node);
  // Older versions have no creation hooks.
  if constexpr (requires { fire_node_creation_hooks(node); }) {
    fire_node_creation_hooks(node);
  }
}

/// By name, as the type belongs to libtorch_python, which we do not link.
inline bool is_python_error(const std::exception& error) {
  return std::string_view(typeid(error).name()).find("python_error") != std::string_view::npos;
}

}  // namespace crosslane

namespace crosslane::torch_private {

// NOLINTBEGIN(misc-unused-using-decls)

// The dispatcher's state on this thread.
using c10::impl::ExcludeDispatchKeyGuard;
using c10::impl::ForceDispatchKeyGuard;
using c10::impl::IncludeDispatchKeyGuard;
using c10::impl::LocalDispatchKeySet;
using c10::impl::PyObject_TorchDispatchMode;
using c10::impl::tls_is_dispatch_key_excluded;
using c10::impl::tls_local_dispatch_key_set;
using c10::impl::TorchDispatchModeKey;
using c10::impl::TorchDispatchModeTLS;

// Devices, generators and values.
using at::CPUGeneratorImpl;
using at::detail::computeStorageNbytes;
using at::detail::createCPUGenerator;
using at::detail::empty_cpu;
using at::detail::getDefaultCPUGenerator;
using at::internal::GRAIN_SIZE;
using at::native::result_type;
using at::native::ResultTypeState;
using at::native::update_result_type_state;
using c10::impl::GenericList;
using c10::impl::VirtualGuardImpl;

// The kernels of torch.optim.
using at::_foreach_add;
using at::_foreach_add_;
using at::_foreach_addcdiv_;
using at::_foreach_addcmul;
using at::_foreach_addcmul_;
using at::_foreach_copy_;
using at::_foreach_div;
using at::_foreach_lerp_;
using at::_foreach_mul;
using at::_foreach_mul_;
using at::_foreach_neg;
using at::_foreach_norm;
using at::_foreach_sqrt;
using at::_foreach_sub_;
using at::_fused_adagrad_;
using at::_fused_adam_;
using at::_fused_adamw_;
using at::_fused_sgd_;

// Autograd's graph and its running backward pass.
using torch::autograd::AccumulateGrad;
using torch::autograd::AutogradMeta;
using torch::autograd::CompiledNodeArgs;
using torch::autograd::CppNode;
using torch::autograd::get_current_graph_task_id;
using torch::autograd::get_current_graph_task_keep_graph;
using torch::autograd::get_current_node;
using torch::autograd::SavedVariable;
using torch::autograd::SavedVariableHooks;
using torch::autograd::SwapSavedVariables;
using torch::autograd::impl::gradient_edge;
using torch::autograd::impl::is_tensor_stealable;
using torch::autograd::impl::set_gradient_edge;

// Functionalization.
using at::functionalization::impl::from_functional_tensor;
using at::functionalization::impl::isFunctionalTensor;
using at::functionalization::impl::sync;
using at::functionalization::impl::to_functional_tensor;

// Views.
using torch::autograd::as_view;
using torch::autograd::CreationMeta;
using torch::autograd::propagate_creation_meta;
using torch::autograd::ViewFunc;
using torch::autograd::impl::get_view_autograd_meta;

// NOLINTEND(misc-unused-using-decls)

/// Equal for two handles on one tensor. LibTorch's optimizers key their state by it.
using TensorId = void*;
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;
using VersionCounter = c10::VariableVersion;
/// The size of what a TensorId points to.
constexpr size_t kTensorHeaderBytes = sizeof(c10::TensorImpl);

inline TensorId id_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl();
}

inline TensorId id_of(const WeakTensor& tensor) {
  return tensor._unsafe_get_target();
}

/// Equal for tensors that share a storage, and null for one that has none.
inline const void* storage_id_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

inline const void* storage_id_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl();
}

inline const void* storage_id_of(const WeakStorage& storage) {
  return storage._unsafe_get_target();
}

inline WeakStorage weaken(const c10::Storage& storage) {
  return storage.getWeakStorageImpl();
}

/// Also of a wrapper, which refuses to show its storage.
inline WeakStorage weak_storage_of(const at::Tensor& tensor) {
  return weaken(tensor.unsafeGetTensorImpl()->unsafe_storage());
}

/// Unlike a guard, this does not put the keys back.
inline void force_tls_local_dispatch_key_set(LocalDispatchKeySet keys) {
  c10::impl::_force_tls_local_dispatch_key_set(keys);
}

/// Whether the memory is a file's, and neither an allocator's nor borrowed from another library.
CROSSLANE_API bool is_mapped(const c10::Storage& storage);

// Whoever writes to a storage first asks it for a writable pointer, and copy-on-write has a hook
// there. A tripwire only notes the request. A barrier calls a function first, and is then gone.

/// False if the hook is in use.
CROSSLANE_API bool set_tripwire(const c10::Storage& storage);
CROSSLANE_API bool has_tripwire(const c10::Storage& storage);
/// False if it had none.
CROSSLANE_API bool remove_tripwire(const c10::Storage& storage);

/// It takes a tripwire's place. The storage must be held until the barrier is gone.
CROSSLANE_API void set_write_barrier(const c10::Storage& storage, void (*call)(c10::StorageImpl*));
CROSSLANE_API void remove_write_barrier(const c10::Storage& storage);
/// Gives the pointer as its allocator knows it, whatever barrier another thread sets or removes.
CROSSLANE_API void use_allocation(const c10::Storage& storage,
                                  c10::function_ref<void(const c10::DataPtr&)> use);

/// Whether this is the only handle, but for a Python object that nothing else holds.
inline bool has_one_holder(const c10::Storage& storage) {
  return storage.use_count() == 1 ||
         (storage.use_count() == 2 &&
          storage.unsafeGetStorageImpl()->pyobj_slot()->has_unique_reference());
}

inline const VersionCounter& version_counter(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->version_counter();
}

inline void bump_version(const at::Tensor& tensor) {
  tensor.unsafeGetTensorImpl()->bump_version();
}

/// False once the storage of a tensor with elements has been resized to nothing.
inline bool storage_initialized(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->storage_initialized();
}

inline bool supports_as_strided(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->support_as_strided();
}

inline bool has_python_object(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() != nullptr;
}

inline bool is_wrapped_number(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

/// A tensor that promotes as a Python number does. No mode sees it being made.
inline at::Tensor make_wrapped_number(const c10::Scalar& number) {
  at::Tensor tensor = at::detail::scalar_tensor_static(number, number.type(), c10::kCPU);
  tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

/// A tensor over a storage, made without the dispatcher.
inline at::Tensor tensor_over(c10::Storage storage, const at::TensorOptions& options) {
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), options.computeDispatchKey(),
                                                  options.dtype());
}

inline void set_sizes_and_strides(const at::Tensor& tensor, at::IntArrayRef sizes,
                                  at::IntArrayRef strides,
                                  std::optional<int64_t> offset = std::nullopt) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
}

inline const at::TensorBase& base_of(const at::Tensor& view) {
  return view._base();
}

/// The tangent of forward-mode AD, which may be undefined.
inline const at::Tensor& tangent_of(const at::Tensor& tensor) {
  return tensor._fw_grad(/*level=*/0);
}

/// Unlike indices() and values(), these take a tensor that is not coalesced.
inline at::Tensor sparse_indices(const at::Tensor& tensor) {
  return tensor._indices();
}

inline at::Tensor sparse_values(const at::Tensor& tensor) {
  return tensor._values();
}

/// Null until autograd has had something to note about the tensor.
inline const AutogradMeta* autograd_meta(const at::Tensor& tensor) {
  return static_cast<const AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
}

inline void set_autograd_meta(const at::Tensor& tensor, std::unique_ptr<AutogradMeta> meta) {
  tensor.unsafeGetTensorImpl()->set_autograd_meta(std::move(meta));
}

/// The edge that autograd has for a tensor, without rebuilding a view's or making a leaf's.
inline torch::autograd::Edge stored_edge(const at::Tensor& tensor) {
  const AutogradMeta* meta = autograd_meta(tensor);
  return meta != nullptr ? torch::autograd::Edge(meta->grad_fn_, meta->output_nr_)
                         : torch::autograd::Edge();
}

inline bool has_leaf_hooks(const at::Tensor& tensor) {
  const AutogradMeta* meta = autograd_meta(tensor);
  return meta != nullptr && !meta->hooks_.empty();
}

/// Of any kind, on the node or on its tensors.
inline bool has_hooks(torch::autograd::Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.pre_hooks().empty() ||
         !node.post_hooks().empty() || !node.retains_grad_hooks().empty() ||
         node.tensor_post_acc_grad_hooks() != nullptr;
}

/// Whether PyTorch generated the node from a derivative's formula.
inline bool is_builtin(const torch::autograd::Node& node) {
  return std::string_view(typeid(node).name()).find("autograd9generated") != std::string_view::npos;
}

/// Whether it is the node of a torch.autograd.Function.
inline bool is_python_function(const torch::autograd::Node& node) {
  return std::string_view(typeid(node).name()).ends_with("6PyNodeE");
}

/// Whether its backward is a program of its own: a Function's, or one that TorchScript derived.
inline bool runs_a_program(const torch::autograd::Node& node) {
  return is_python_function(node) ||
         std::string_view(typeid(node).name()).ends_with("DifferentiableGraphBackwardE");
}

/// Whether it is a Function's node, and not the one that gives a registered op its derivative.
inline bool is_custom(const torch::autograd::Node& node) {
  return is_python_function(node)
             ? !node.name().starts_with("GeneratedBackwardFor")
             : std::string_view(typeid(node).name()).find("7CppNode") != std::string_view::npos;
}

/// Makes graphs that are built from now on send a leaf's gradient to this node, while it lives.
CROSSLANE_API void set_accumulator(const at::Tensor& leaf, const NodePtr& node);

/// Gives a node one more input, with the shape, dtype and stream of the one that an edge leads to,
/// which is no nested tensor.
CROSSLANE_API void add_input_like(torch::autograd::Node& node, const torch::autograd::Edge& edge);

/// The node of a matrix product or convolution computes only the gradients whose edges are valid.
CROSSLANE_API bool is_product(const torch::autograd::Node& node);

/// The node inside the one that a write through a view makes; null for any other. Its edges after
/// the first must be those of the outer node.
CROSSLANE_API NodePtr node_inside(const torch::autograd::Node& node);

/// Appends what a built-in node has saved for backward.
CROSSLANE_API void list_saved(torch::autograd::Node& node, std::vector<SavedVariable*>& saved);
/// Null if it has none.
CROSSLANE_API SavedVariableHooks* hooks_of(const SavedVariable& saved);
/// The saved tensor. It is undefined if hooks have it, or if backward would refuse it as modified.
CROSSLANE_API const at::Tensor& intact_data_of(const SavedVariable& saved);
/// Freeing a tensor takes the GIL if it or its base was ever in Python. Where Python has let go,
/// this saves an alias with the same history and version, which backward can free without it.
/// The saved tensor must be intact, plain and dense.
CROSSLANE_API void drop_python_objects(SavedVariable& saved);

template <typename Function>
torch::autograd::AutogradContext* context_of(CppNode<Function>& node) {
  return &node.ctx_;
}

/// The name of the node that a write through a view gives to the view's base.
constexpr std::string_view kCopySlicesName = "torch::autograd::CopySlices";
/// The name of the node that `to` makes.
constexpr std::string_view kCastName = "ToCopyBackward0";
/// The ops behind `to` and copy-on-write.
constexpr std::string_view kCopyName = "aten::_to_copy";
constexpr std::string_view kLazyCloneName = "aten::_lazy_clone";
/// The op that assigning to `.data` calls.
constexpr std::string_view kShallowCopyCheckName = "aten::_has_compatible_shallow_copy_type";

/// Whether a functionalized tensor has yet to take in a write to one of its aliases.
inline bool has_pending_write(const at::Tensor& tensor) {
  return isFunctionalTensor(tensor) &&
         !at::functionalization::impl::unsafeGetFunctionalWrapper(tensor)->is_up_to_date();
}

/// Runs a backward pass that accumulates into leaves, in the C++ engine. Python's override would
/// leave an exception pending on this thread.
CROSSLANE_API void execute_backward(const torch::autograd::edge_list& roots,
                                    const torch::autograd::variable_list& grads, bool keep_graph);

/// Has the backward pass that is running call this as it ends. One that fails only destroys it.
CROSSLANE_API void queue_callback(std::function<void()> callback);

/// A backward pass that fails leaves its other tasks, with their nodes and gradients, in a queue of
/// the thread's. This drops them.
CROSSLANE_API void discard_ready_queue();

/// Sets MKL's threads for this thread alone, and returns the last such setting, which is 0 at
/// first. It returns nothing where torch has no MKL.
CROSSLANE_API std::optional<int> set_mkl_threads(int count);

}  // namespace crosslane::torch_private

// functorch's headers change between versions, and only torch_private.cpp includes them.
namespace crosslane::functorch {

/// How many torch.func transforms, our own vmap layers among them, are active on this thread.
CROSSLANE_API size_t depth();
CROSSLANE_API bool innermost_is_functionalize();

CROSSLANE_API bool is_wrapped(const at::Tensor& tensor);
/// The tensor under every transform's wrapper.
CROSSLANE_API const at::Tensor& unwrapped(const at::Tensor& tensor);

/// A vmap over dimension 0, in which each slice draws its own random numbers.
class CROSSLANE_API VmapLayer {
 public:
  explicit VmapLayer(c10::SymInt size);
  ~VmapLayer();
  VmapLayer(const VmapLayer&) = delete;
  VmapLayer& operator=(const VmapLayer&) = delete;

  const c10::SymInt& size() const { return size_; }
  at::Tensor slices_of(const at::Tensor& batch) const;
  bool is_sliced(const at::Tensor& tensor) const;
  /// The values of all slices along dimension 0. It may be a view, and may be expanded.
  at::Tensor batch_of(const at::Tensor& tensor) const;

 private:
  c10::SymInt size_;
  int64_t level_;
};

}  // namespace crosslane::functorch
