#include <crosslane/map.h>

#include "map/engine.h"
#include "map/kernels.h"
#include "map/trace.h"

namespace crosslane {
namespace {

using mapping::Tensors;

class LambdaBody final : public mapping::Body {
 public:
  /// The inputs of `run` after the first `slice_count` replace `args`, as they do in tracing.
  LambdaBody(const MapBody& function, size_t slice_count, at::TensorList args)
      : function_(function),
        slice_count_(slice_count),
        args_(args),
        type_(&function.target_type()) {}

  /// For a function that only wraps the user's, and so has the same type for all of them.
  void identify_by(const std::type_info& type) { type_ = &type; }

  Tensors run(at::TensorList inputs) override {
    Tensors outputs = function_(inputs.slice(0, slice_count_),
                                inputs.size() > slice_count_ ? inputs.slice(slice_count_) : args_);
    const auto defined = c10::fmap(outputs, [](const at::Tensor& one) { return one.defined(); });
    TORCH_CHECK_VALUE(defined_.value_or(defined) == defined, "crosslane.map: the body's outputs ",
                      "differ in number, or in which are undefined, between slices; every slice ",
                      "must give the same structure");
    defined_ = defined;
    std::erase_if(outputs, [](const at::Tensor& output) { return !output.defined(); });
    return outputs;
  }

  size_t identity() const override { return type_->hash_code(); }

  Tensors with_undefined(const Tensors& outputs) const {
    auto next = outputs.begin();
    return c10::fmap(defined_.value_or(std::vector<bool>()),
                     [&](bool defined) { return defined ? *next++ : at::Tensor(); });
  }

 private:
  const MapBody& function_;
  size_t slice_count_;
  at::TensorList args_;
  const std::type_info* type_;
  std::optional<std::vector<bool>> defined_;
};

}  // namespace

Tensors map(const MapBody& body, at::TensorList xs, at::TensorList args,
            std::optional<int64_t> chunk_size) {
  LambdaBody lambda(body, xs.size(), args);
  return lambda.with_undefined(mapping::run_map(lambda, xs, chunk_size));
}

at::Tensor map(const std::function<at::Tensor(const at::Tensor&)>& body, const at::Tensor& xs,
               std::optional<int64_t> chunk_size) {
  const MapBody of_lists = [&](at::TensorList slices, at::TensorList /*args*/) {
    return Tensors{body(slices[0])};
  };
  LambdaBody lambda(of_lists, 1, {});
  lambda.identify_by(body.target_type());
  return lambda.with_undefined(mapping::run_map(lambda, xs, chunk_size))[0];
}

Tensors map(const std::string& body, at::TensorList xs, at::TensorList args,
            std::optional<int64_t> chunk_size) {
  return kernels::call_map(body, xs, args, chunk_size, std::nullopt);
}

MapExplanation explain_map(const MapBody& body, at::TensorList xs, at::TensorList args,
                           std::optional<int64_t> chunk_size) {
  LambdaBody lambda(body, xs.size(), args);
  return mapping::explain(lambda, xs, chunk_size);
}

std::string trace_body(const MapBody& body, at::TensorList example_slices, at::TensorList args) {
  const MapBody all_defined = [&](at::TensorList slices, at::TensorList shared) {
    Tensors outputs = body(slices, shared);
    TORCH_CHECK_TYPE(std::ranges::all_of(outputs, &at::Tensor::defined),
                     "crosslane.trace_body: the body returns an undefined tensor, which its text ",
                     "cannot hold; leave it out");
    return outputs;
  };
  LambdaBody lambda(all_defined, example_slices.size(), {});
  return mapping::trace_closed(lambda, mapping::concatenated(example_slices, args),
                               example_slices.size());
}

}  // namespace crosslane
