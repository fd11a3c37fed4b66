#include <crosslane/portal.h>
#include <torch/custom_class.h>

#include "plugin/mode_kernels.h"
#include "plugin/script_values.h"
#include "portal/kernels.h"
#include "portal/mailbox.h"
#include "portal/ticket.h"

namespace crosslane::plugin {
namespace {

struct PortalObject : torch::CustomClassHolder, Portal {
  PortalObject(MaybeTensor tensor, std::optional<int64_t> tensor_life)
      : Portal(or_undefined(std::move(tensor)), tensor_life) {}
};

void register_portal(torch::Library& m) {
  using Self = c10::intrusive_ptr<PortalObject>;
  const std::initializer_list<torch::arg> tensor_and_life = {
      torch::arg("tensor"), torch::arg("tensor_life") = torch::arg::none()};
  m.class_<PortalObject>("Portal")
      .def(torch::init<MaybeTensor, std::optional<int64_t>>(), "", tensor_and_life)
      .def("blue", [](const Self& self) { return self->blue(); })
      .def("orange",
           [](const Self& self, const at::Tensor& phony) { return or_none(self->orange(phony)); })
      .def("copy", [](const Self& self, const std::string& prev, const std::string& next,
                      const at::Tensor& phony) { return self->copy(prev, next, phony); })
      .def("tensor", [](const Self& self) { return or_none(self->tensor()); })
      .def("tensor_life", [](const Self& self) { return self->tensor_life(); })
      .def("check_tensor_life", [](const Self& self) { self->check_tensor_life(); })
      .def(
          "put_tensor",
          [](const Self& self, MaybeTensor tensor, std::optional<int64_t> tensor_life) {
            self->put_tensor(or_undefined(std::move(tensor)), tensor_life);
          },
          "", tensor_and_life)
      .def("use_tensor", [](const Self& self) { return or_none(self->use_tensor()); })
      .def("grad", [](const Self& self) { return or_none(self->grad()); })
      .def("put_grad", [](const Self& self, const at::Tensor& grad) { self->put_grad(grad); })
      .def("use_grad", [](const Self& self) { return self->use_grad(); })
      // For the Python class, which keeps its own state so that Dynamo can trace it.
      .def_static("_put_grad", [](const MaybeTensor& phony,
                                  const at::Tensor& grad) { return put_in_mailbox(phony, grad); })
      .def_static("_grad",
                  [](const MaybeTensor& phony) { return or_none(Mailbox::of(phony)->peek()); })
      .def_static("_use_grad", [](const MaybeTensor& phony) { return Mailbox::of(phony)->take(); });
}

// A tracer makes its node before it runs the op, so a call is checked before it gets there.
void prepare_blue(Stack& stack) {
  kernels::check_portal_blue(torch::jit::last(stack, 3)[0].toTensor());
  mark_traced(stack);
}

template <size_t kArguments>
void prepare_reader(Stack& stack) {
  const at::Tensor& ticket = torch::jit::last(stack, kArguments)[0].toTensor();
  if (!ticket.is_meta() && !ticket.key_set().has(c10::DispatchKey::Python)) {
    open_ticket(ticket);
  }
  mark_traced(stack);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(crosslane, m) {
  register_portal(m);
  // A CUDA graph copies its inputs, and a copy of a ticket is no ticket.
  const std::vector<at::Tag> tags{at::Tag::cudagraph_unsafe};

  def_with_effects(
      m, "portal_blue(Tensor tensor, Tensor? mailbox=None, bool traced=False) -> (Tensor, Tensor)",
      tags);
  Kernels(m, "portal_blue")
      .backend<kernels::portal_blue>()
      .autograd<kernels::portal_blue_autograd>()
      .functionalize<mark_traced>()
      .proxy_and_shape<prepare_blue, kernels::portal_blue_shape>()
      .transforms<kernels::portal_blue_inline>();

  def_with_effects(m, "portal_orange(Tensor ticket, Tensor phony, bool traced=False) -> Tensor",
                   tags);
  Kernels(m, "portal_orange")
      .backend<kernels::portal_orange>()
      .autograd<kernels::portal_orange_autograd>()
      .functionalize<mark_traced>()
      .proxy_and_shape<prepare_reader<3>, kernels::portal_orange_shape>()
      .transforms<kernels::portal_orange_inline>();

  def_with_effects(m,
                   "portal_copy(Tensor ticket, Tensor phony, str prev, str next, "
                   "bool traced=False) -> (Tensor, Tensor)",
                   tags);
  Kernels(m, "portal_copy")
      .backend<kernels::portal_copy>()
      .autograd<kernels::portal_copy_autograd>()
      .functionalize<mark_traced>()
      .proxy_and_shape<prepare_reader<5>, kernels::portal_copy_shape>()
      .transforms<kernels::portal_copy_inline>();
}

}  // namespace crosslane::plugin
