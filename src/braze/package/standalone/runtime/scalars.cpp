// Ops that take a Scalar, which torch's C interface cannot pass. It can pass an int, a float or a
// bool, so each such op gets an adapter: an op that takes those, and hands them on.
// Only a project that needs this file has it.

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <map>
#include <mutex>
#include <string>

namespace {

struct Adapter : c10::OperatorKernel {
  std::string op, overload;

  Adapter(const char *op, const char *overload) : op(op), overload(overload) {}

  // As in Python, a number may stand for a tensor, and then counts for less in type promotion.
  void operator()(const c10::OperatorHandle &, c10::DispatchKeySet, c10::Stack *stack) {
    const auto target = c10::Dispatcher::singleton().findSchemaOrThrow(op.c_str(), overload.c_str());
    const auto &arguments = target.schema().arguments();
    auto item = stack->end() - arguments.size();
    for (const auto &argument : arguments) {
      if (item->isScalar() && argument.type()->kind() == c10::TypeKind::TensorType)
        *item = at::native::wrapped_scalar_tensor(item->toScalar());
      ++item;
    }
    target.callBoxed(stack);
  }
};

}  // namespace

extern "C" const char *braze_adapter(const char *op, const char *overload, const char *signature) {
  static std::mutex turn;
  static std::map<std::string, std::string> names;
  static torch::Library library(torch::Library::FRAGMENT, "braze_adapters", std::nullopt, __FILE__, __LINE__);

  const std::lock_guard<std::mutex> guard(turn);
  std::string &name = names[std::string(op) + "." + overload + signature];
  if (name.empty()) {
    name = "braze_adapters::at_" + std::to_string(reinterpret_cast<uintptr_t>(&name));  // unique among all models
    library.def((name + signature).c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Adapter>(op, overload)));
  }
  return name.c_str();
}
