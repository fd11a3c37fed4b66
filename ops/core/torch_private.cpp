#include "core/torch_private.h"

#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/functorch/TensorWrapper.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/COWDeleter.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/generated/Functions.h>

namespace crosslane::torch_private {
namespace {

/// The engine offers only its subclasses a way to replace a thread's queue.
struct EngineQueue : torch::autograd::Engine {
  static void discard() {
    (get_default_engine().*
     &EngineQueue::init_local_ready_queue)(std::make_shared<torch::autograd::ReadyQueue>());
  }
};

/// Reaches a private member, as an explicit instantiation may name one.
template <typename Tag, auto Member>
struct Reveal {
  friend auto member(Tag /*tag*/) { return Member; }
};

struct SavedData {
  friend auto member(SavedData);
};
struct SavedVersion {
  friend auto member(SavedVersion);
};
struct SavedHooks {
  friend auto member(SavedHooks);
};
template struct Reveal<SavedData, &SavedVariable::data_>;
template struct Reveal<SavedVersion, &SavedVariable::saved_version_>;
template struct Reveal<SavedHooks, &SavedVariable::hooks_>;

/// Where a class of node keeps a saved tensor, or a list of them.
struct SavedField {
  template <typename Class>
  explicit SavedField(SavedVariable Class::* field)
      : type(&typeid(Class)), one(static_cast<decltype(one)>(field)) {}
  template <typename Class>
  explicit SavedField(std::vector<SavedVariable> Class::* field)
      : type(&typeid(Class)), many(static_cast<decltype(many)>(field)) {}

  const std::type_info* type;
  SavedVariable torch::autograd::Node::* one = nullptr;
  std::vector<SavedVariable> torch::autograd::Node::* many = nullptr;
};

const std::vector<SavedField>& saved_fields_of(const std::type_info& type) {
  // The build lists them from torch's own header.
  static const SavedField fields[] = {
  // NOLINT(modernize-avoid-c-arrays)
#define CROSSLANE_SAVED(Class, field) SavedField(&torch::autograd::generated::Class::field),
#include "saved_fields.inc"
#undef CROSSLANE_SAVED
  };
  // By address, as comparing types may compare their names.
  thread_local std::unordered_map<const std::type_info*, std::vector<SavedField>> by_type;
  const auto [known, is_new] = by_type.try_emplace(&type);
  if (is_new) {
    std::ranges::copy_if(fields, std::back_inserter(known->second),
                         [&](const SavedField& field) { return *field.type == type; });
  }
  return known->second;
}

}  // namespace

#if __has_include(<c10/core/StorageMaterializer.h>)

namespace {

struct Materializer {
  friend auto member(Materializer);
};
template struct Reveal<Materializer, &c10::StorageImpl::materialize_fn_>;

c10::MaterializeFn materializer_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->*member(Materializer());
}

// Torch takes the hook away once it has called it.
void trip(c10::StorageImpl* /*storage*/) {}

}  // namespace

bool set_tripwire(const c10::Storage& storage) {
  const bool is_free = materializer_of(storage) == nullptr;
  if (is_free) {
    storage.unsafeGetStorageImpl()->set_materializer(trip);
  }
  return is_free;
}

bool has_tripwire(const c10::Storage& storage) {
  return materializer_of(storage) == trip;
}

void set_write_barrier(const c10::Storage& storage, void (*call)(c10::StorageImpl*)) {
  if (materializer_of(storage) != call) {
    if (materializer_of(storage) != nullptr) {
      storage.mutable_data();
    }
    storage.unsafeGetStorageImpl()->set_materializer(call);
  }
}

void remove_write_barrier(const c10::Storage& storage) {
  storage.unsafeGetStorageImpl()->clear_materializer();
}

void use_allocation(const c10::Storage& storage, c10::function_ref<void(const c10::DataPtr&)> use) {
  use(storage.data_ptr());
}

static bool was_allocated(const c10::Storage& storage) {
  return storage.allocator() != nullptr;
}

#else

// In older versions the hook is copy-on-write's alone. Memory with one owner goes back to it at a
// write, which makes a tripwire. Memory with two is cloned by the storage's allocator, so a barrier
// is an allocator whose clone is the memory itself.
namespace {

namespace cow = c10::impl::cow;

/// Held while a storage's pointer changes hands.
std::mutex barrier_mutex;

class Barrier final : public c10::Allocator {
 public:
  static Barrier* of(const c10::Storage& storage) {
    return dynamic_cast<Barrier*>(storage.allocator());
  }

  Barrier(c10::StorageImpl& storage, void (*call)(c10::StorageImpl*))
      : memory(std::move(storage._mutable_data_ptr_no_checks())),
        allocator(storage.allocator()),
        storage_(storage),
        call_(call) {
    // This owner never lets go.
    static auto* const shared = new cow::COWDeleterContext({nullptr, [](void* /*nothing*/) {}});
    shared->increment_refcount();
    storage.set_allocator(this);
    storage.set_data_ptr_noswap({memory.get(), shared, cow::cow_deleter, memory.device()});
  }

  void remove() {
    storage_.set_allocator(allocator);
    if (storage_.data() == memory.get()) {
      storage_.set_data_ptr_noswap(std::move(memory));
    }
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes != storage_.nbytes()) {
      return allocator->allocate(bytes);  // For a resize, which then asks to write.
    }
    thread_local std::unique_ptr<Barrier> in_use_until_the_next;
    const auto keep = c10::make_scope_exit([&] { in_use_until_the_next.reset(this); });
    {
      const std::scoped_lock lock(barrier_mutex);
      storage_._mutable_data_ptr_no_checks().release_context();  // Torch has counted it off.
      remove();
    }
    call_(&storage_);
    return std::move(storage_._mutable_data_ptr_no_checks());
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {}

  c10::DataPtr memory;
  c10::Allocator* allocator;

 private:
  c10::StorageImpl& storage_;
  void (*call_)(c10::StorageImpl*);
};

}  // namespace

bool set_tripwire(const c10::Storage& storage) {
  return !cow::is_cow_data_ptr(storage.data_ptr()) &&
         cow::lazy_clone_storage(*storage.unsafeGetStorageImpl());
}

bool has_tripwire(const c10::Storage& storage) {
  return cow::is_cow_data_ptr(storage.data_ptr()) && Barrier::of(storage) == nullptr;
}

void set_write_barrier(const c10::Storage& storage, void (*call)(c10::StorageImpl*)) {
  if (Barrier::of(storage) == nullptr) {
    if (cow::is_cow_data_ptr(storage.data_ptr())) {
      storage.mutable_data();
    }
    const std::scoped_lock lock(barrier_mutex);
    new Barrier(*storage.unsafeGetStorageImpl(), call);
  }
}

void remove_write_barrier(const c10::Storage& storage) {
  if (const std::unique_ptr<Barrier> barrier{Barrier::of(storage)}) {
    const std::scoped_lock lock(barrier_mutex);
    barrier->remove();
  }
}

void use_allocation(const c10::Storage& storage, c10::function_ref<void(const c10::DataPtr&)> use) {
  const std::scoped_lock lock(barrier_mutex);
  const Barrier* barrier = Barrier::of(storage);
  use(barrier != nullptr ? barrier->memory : storage.data_ptr());
}

static bool was_allocated(const c10::Storage& storage) {
  const std::scoped_lock lock(barrier_mutex);
  const Barrier* barrier = Barrier::of(storage);
  return (barrier != nullptr ? barrier->allocator : storage.allocator()) != nullptr;
}

#endif

bool is_mapped(const c10::Storage& storage) {
  // What from_blob makes, as NumPy and DLPack call it.
  static const c10::DeleterFnPtr of_borrowed = c10::InefficientStdFunctionContext::makeDataPtr(
                                                   nullptr, [](void*) {}, c10::kCPU)
                                                   .get_deleter();
  bool is_borrowed = false;
  use_allocation(storage, [&](const c10::DataPtr& memory) {
    is_borrowed = memory.get_context() == nullptr || memory.get_deleter() == of_borrowed;
  });
  return !is_borrowed && !was_allocated(storage);
}

bool remove_tripwire(const c10::Storage& storage) {
  const bool had_one = has_tripwire(storage);
  if (had_one) {
    storage.mutable_data();
  }
  return had_one;
}

void set_accumulator(const at::Tensor& leaf, const NodePtr& node) {
  AutogradMeta* meta = torch::autograd::impl::materialize_autograd_meta(leaf);
  const std::scoped_lock lock(meta->mutex_);
  meta->grad_accumulator_ = decltype(meta->grad_accumulator_)(node);
}

void add_input_like(torch::autograd::Node& node, const torch::autograd::Edge& edge) {
  const torch::autograd::InputMetadata& like = edge.function->input_metadata(edge.input_nr);
  const c10::OptionalStreamGuard on_its_stream(like.device().is_cpu() || like.device().is_meta()
                                                   ? std::nullopt
                                                   : std::optional(like.stream()));
  node.add_input_metadata(like.options(), like.shape_as_dim_vector(), like.is_tensor_subclass(),
                          like.is_nested_tensor(), like.grad_dtype());
}

bool is_product(const torch::autograd::Node& node) {
  namespace of = torch::autograd::generated;
  const std::type_info& type = typeid(node);
  return type == typeid(of::AddmmBackward0) || type == typeid(of::MmBackward0) ||
         type == typeid(of::BmmBackward0) || type == typeid(of::BaddbmmBackward0) ||
         type == typeid(of::MvBackward0) || type == typeid(of::AddmvBackward0) ||
         type == typeid(of::ConvolutionBackward0);
}

NodePtr node_inside(const torch::autograd::Node& node) {
  return typeid(node) == typeid(torch::autograd::CopySlices)
             ? static_cast<const torch::autograd::CopySlices&>(node).fn
             : nullptr;
}

void list_saved(torch::autograd::Node& node, std::vector<SavedVariable*>& saved) {
  const NodePtr inner = node_inside(node);
  torch::autograd::Node& saver = inner ? *inner : node;
  for (const SavedField& field : saved_fields_of(typeid(saver))) {
    if (field.one != nullptr) {
      saved.push_back(&(saver.*field.one));
    } else {
      for (SavedVariable& one : saver.*field.many) {
        saved.push_back(&one);
      }
    }
  }
}

SavedVariableHooks* hooks_of(const SavedVariable& saved) {
  return (saved.*member(SavedHooks())).get();
}

const at::Tensor& intact_data_of(const SavedVariable& saved) {
  static const at::Tensor none;
  const at::Tensor& data = saved.*member(SavedData());
  const bool is_intact = data.defined() && version_counter(data).enabled() &&
                         version_counter(data).current_version() == saved.*member(SavedVersion());
  return is_intact ? data : none;
}

void drop_python_objects(SavedVariable& saved) {
  const at::Tensor& data = intact_data_of(saved);
  if (data.is_leaf()) {
    return;
  }
  if (has_python_object(data) ? data.unsafeGetTensorImpl()->pyobj_slot()->has_unique_reference()
                              : data.is_view() && !base_of(data).is_leaf()) {
    at::Tensor alias = data.tensor_data();
    set_gradient_edge(alias, gradient_edge(data));
    saved.*member(SavedData()) = std::move(alias);
  }
}

void execute_backward(const torch::autograd::edge_list& roots,
                      const torch::autograd::variable_list& grads, bool keep_graph) {
  torch::autograd::Engine::get_default_engine().Engine::execute(roots, grads, keep_graph,
                                                                /*create_graph=*/false,
                                                                /*accumulate_grad=*/true);
}

void queue_callback(std::function<void()> callback) {
  torch::autograd::Engine::get_default_engine().queue_callback(std::move(callback));
}

void discard_ready_queue() {
  EngineQueue::discard();
}

std::optional<int> set_mkl_threads(int count) {
  // MKL is linked into libtorch_cpu, where there is one.
  static const auto set_threads = reinterpret_cast<int (*)(int)>([] {
    void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    return dlsym(torch != nullptr ? torch : RTLD_DEFAULT, "MKL_Set_Num_Threads_Local");
  }());
  return set_threads != nullptr ? std::optional(set_threads(count)) : std::nullopt;
}

}  // namespace crosslane::torch_private

namespace crosslane::functorch {

namespace ft = at::functorch;

size_t depth() {
  return ft::getDynamicLayerStack().size();
}

bool innermost_is_functionalize() {
  const auto& layers = ft::getDynamicLayerStack();
  return !layers.empty() && layers.back().key() == ft::TransformType::Functionalize;
}

bool is_wrapped(const at::Tensor& tensor) {
  return &unwrapped(tensor) != &tensor;
}

const at::Tensor& unwrapped(const at::Tensor& tensor) {
  if (const auto* batched = ft::maybeGetBatchedImpl(tensor)) {
    return unwrapped(batched->value());
  }
  if (const auto* wrapper = ft::maybeGetTensorWrapper(tensor)) {
    return unwrapped(wrapper->value());
  }
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): a copy would add an owner.
}

VmapLayer::VmapLayer(c10::SymInt size)
    : size_(std::move(size)),
      level_(ft::initAndPushDynamicLayer(ft::TransformType::Vmap, size_,
                                         ft::RandomnessType::Different)) {}

VmapLayer::~VmapLayer() {
  ft::popDynamicLayerAndDeleteMetadata();
}

at::Tensor VmapLayer::slices_of(const at::Tensor& batch) const {
  return ft::addBatchDim(batch, 0, level_);
}

bool VmapLayer::is_sliced(const at::Tensor& tensor) const {
  return ft::isBatchedAtLevel(tensor, level_);
}

at::Tensor VmapLayer::batch_of(const at::Tensor& tensor) const {
  auto [batch, dim] = ft::unwrapTensorAtLevel(tensor, level_);
  if (dim) {
    return *dim == 0 ? batch : batch.movedim(*dim, 0);
  }
  std::vector<c10::SymInt> sizes = batch.sym_sizes().vec();
  sizes.insert(sizes.begin(), size_);
  return batch.expand_symint(sizes);
}

}  // namespace crosslane::functorch
