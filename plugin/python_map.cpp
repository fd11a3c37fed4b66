// Map for a body that is a Python callable, which the front knows by a handle.
#include <torch/custom_class.h>

#include "graph/text.h"
#include "map/engine.h"
#include "map/trace.h"
#include "plugin/python_call.h"

namespace crosslane::plugin {
namespace {

using mapping::Tensors;
using ChunkSize = std::optional<int64_t>;

class PythonBody final : public mapping::Body {
 public:
  explicit PythonBody(int64_t handle, int64_t identity = 0)
      : handle_(handle), identity_(identity) {}

  Tensors run(at::TensorList slices) override {
    static const PythonOp run_body("crosslane::_run_body");
    return run_body(handle_, slices).toTensorVector();
  }

  size_t identity() const override { return identity_; }
  std::string slice_name(size_t index) const override { return ask("slice", index); }
  std::string output_name(size_t index) const override { return ask("output", index); }

  std::optional<std::string> recoverable(const std::exception& error) const override {
    if (dynamic_cast<const c10::Error*>(&error) != nullptr) {
      return Body::recoverable(error);
    }
    std::string failure = ask("failure", 0);
    return failure.empty() ? std::nullopt : std::optional(std::move(failure));
  }

 private:
  std::string ask(const char* topic, size_t index) const {
    static const PythonOp describe("crosslane::_describe_body");
    return describe(handle_, topic, static_cast<int64_t>(index)).toStringRef();
  }

  int64_t handle_;
  size_t identity_;
};

Tensors run(int64_t handle, int64_t identity, const Tensors& xs, ChunkSize chunk_size) {
  PythonBody body(handle, identity);
  return mapping::run_map(body, xs, chunk_size);
}

std::tuple<bool, int64_t, std::string> explain(int64_t handle, const Tensors& xs,
                                               ChunkSize chunk_size) {
  PythonBody body(handle);
  MapExplanation found = mapping::explain(body, xs, chunk_size);
  return {found.vectorised, found.chunk_size, std::move(found.reason)};
}

std::string trace_closed(int64_t handle, const Tensors& inputs, int64_t slice_count) {
  PythonBody body(handle);
  return mapping::trace_closed(body, inputs, slice_count);
}

/// The text of the body, and the tensors that it closes over, which are the op's args.
std::tuple<std::string, Tensors> trace(int64_t handle, const Tensors& xs, ChunkSize chunk_size) {
  PythonBody body(handle);
  mapping::count_slices(body, xs, chunk_size);
  mapping::Recording found = mapping::trace(body, mapping::example_slices(xs), xs.size()).recording;
  return {graph::print(*found.program), std::move(found.args)};
}

/// Static methods, unlike ops, are seen by no mode or transform.
struct PythonMap : torch::CustomClassHolder {};

}  // namespace

TORCH_LIBRARY_FRAGMENT(crosslane, m) {
  m.def("_run_body(int handle, Tensor[] slices) -> Tensor[]");
  m.def("_describe_body(int handle, str topic, int index) -> str");
  m.class_<PythonMap>("_PythonMap")
      .def_static("run", &run)
      .def_static("explain", &explain)
      .def_static("trace_closed", &trace_closed)
      .def_static("trace", &trace)
      .def_static("cache_use", [] {
        const graph::CacheUse use = graph::cache_use();
        return std::tuple(static_cast<int64_t>(use.bodies), static_cast<int64_t>(use.bytes));
      });
}

}  // namespace crosslane::plugin
